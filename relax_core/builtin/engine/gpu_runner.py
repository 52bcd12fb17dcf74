"""Runs the model on a GPU: Triton attention, compiled blocks, and a CUDA graph for each batch size."""

import logging
import warnings
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from relax_core.builtin.engine.cache import SCRATCH_CELL, KvCache
from relax_core.builtin.engine.paged_kernels import DecodeAttention, PrefillAttention
from relax_core.builtin.engine.runner import Decoded, Runner
from relax_core.builtin.engine.sampling import Rows, needs_nucleus
from relax_core.builtin.engine.sequence import Sequence
from relax_core.interfaces.bridge import Attention, LanguageModel
from relax_core.modeling.attention import pack
from relax_core.modeling.compiling import compile_blocks, compiled
from relax_core.modeling.forest import filler
from relax_core.modeling.forest_kernels import KernelAttention
from relax_core.modeling.routing import Routing

log = logging.getLogger(__name__)


class GpuRunner(Runner):
    """A step feeds itself on the device, so the host looks at the tokens only once in a burst."""

    burst = 16
    prefill_tokens = 8192

    def __init__(
        self, model: LanguageModel, cache: KvCache, vocab_size: int, max_batch: int, max_length: int,
        *, compiles: bool, expects_nucleus: bool, routing: Routing | None = None,
    ) -> None:  # fmt: skip
        super().__init__(model, cache, vocab_size, routing)
        self._buckets = [size for size in (4, 8, 16, 24, 32, 48, 64, 96) if size < max_batch]
        self._buckets += [*range(128, max_batch, 32), max(max_batch, 2)]
        size, zeros = self._buckets[-1], partial(torch.zeros, device=self.device)
        self._rows = Rows(*(zeros(size, dtype=dtype) for dtype in [torch.long] * 4 + [torch.float32] * 2))
        self._table = zeros((size, max_length), dtype=torch.int32)
        self._step = zeros(1, dtype=torch.long)
        self._tokens, self._logprobs = zeros((self.burst, size), dtype=torch.long), zeros((self.burst, size))
        self._experts = zeros((self.burst, size, *routing.shape), dtype=routing.dtype) if routing else zeros(0)
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        self._capture_stream, self._expects_nucleus = torch.cuda.Stream(), expects_nucleus
        if compiles:
            compile_blocks(model)
            self.sampler.draw = compiled(self.sampler.draw)
        self._capturable = self._warm_up()

    def storing(self, attention: Attention, cells: Tensor) -> Attention:
        assert isinstance(attention, KernelAttention)
        return PrefillAttention(attention, cells)

    def decode(self, sequences: list[Sequence], steps: int) -> Decoded:
        count = len(sequences)
        bucket = next(size for size in self._buckets if size >= count)
        nucleus = needs_nucleus(sequences)
        graph = self._graphs.get((bucket, nucleus))
        take_step = graph.replay if graph else partial(self._take_step, bucket, nucleus)
        table = np.full((bucket, max(sequence.length for sequence in sequences) - 1 + steps), SCRATCH_CELL, np.int32)
        for row, sequence in zip(table, sequences, strict=False):
            used = sequence.length - 1 + steps
            row[:used] = sequence.cells[:used]
        self._table[:bucket, : table.shape[1]] = torch.from_numpy(table).to(self.device)
        self._clear()
        for buffer, values in zip(self._rows, Rows.of(sequences, self.device), strict=True):
            buffer[:count] = values
        for _ in range(steps):
            take_step()
        torch.cuda.current_stream().synchronize()
        experts = self._experts[:steps, :count].transpose(0, 1).contiguous().cpu().numpy() if self.routing else None
        return Decoded(self._tokens[:steps, :count].T.tolist(), self._logprobs[:steps, :count].T.tolist(), experts)

    def weights_moved(self) -> None:
        self._capture()

    def _clear(self) -> None:
        for buffer in (*self._rows, self._step):
            buffer.zero_()

    def _take_step(self, bucket: int, nucleus: bool) -> None:
        # Detached, so that the compiler sees plain tensors rather than views of a larger one.
        rows = Rows(*(buffer[:bucket].detach() for buffer in self._rows))
        attention = DecodeAttention(self._table, self._rows.positions)
        tokens, logprobs = self.next_tokens(rows, attention, nucleus=nucleus)
        self._tokens[:, :bucket].index_copy_(0, self._step, tokens[None])
        self._logprobs[:, :bucket].index_copy_(0, self._step, logprobs[None])
        if self.routing:
            self._experts[:, :bucket].index_copy_(0, self._step, self.routing.chosen()[None])
        rows.tokens.copy_(tokens)
        rows.positions.add_(1)
        self._step.add_(1)

    def _rehearse(self, bucket: int, nucleus: bool) -> None:
        """A step on empty rows. It loads the kernels and workspaces, which a capture may not do."""
        self._clear()
        self._table[:, 0] = SCRATCH_CELL
        self._take_step(bucket, nucleus)

    def _capture(self) -> None:
        """All graphs at once: a capture fails if another thread waits for the device, as a compiler's does."""
        self._graphs.clear()
        if not self._capturable:
            return
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.no_grad(), torch.cuda.stream(self._capture_stream):
            for bucket, nucleus in product(reversed(self._buckets), {False, self._expects_nucleus}):
                self._rehearse(bucket, nucleus)
                graph = self._graphs[bucket, nucleus] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._take_step(bucket, nucleus)
                graph.capture_end()
        torch.cuda.synchronize()

    def _warm_up(self) -> bool:
        """Compile while no other thread runs the model, and find out whether a step can be captured."""
        forest, attention = pack(filler(self.prefill_tokens // 4), self.device)
        self.prefill(forest, attention, np.full(len(forest.ids), SCRATCH_CELL, np.int32))
        # The compiler tunes its kernels for the first size that it sees.
        for bucket in (min(self._buckets, key=lambda size: abs(size - 64)), self._buckets[0]):
            self._rehearse(bucket, nucleus=False)
        self._clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self._take_step(self._buckets[0], nucleus=False)
            torch.cuda.set_sync_debug_mode("default")
        if waits := any("called a synchronizing" in str(warning.message) for warning in caught):
            log.warning("This model's layers wait for the host, so sampling runs without CUDA graphs.")
        return not waits
