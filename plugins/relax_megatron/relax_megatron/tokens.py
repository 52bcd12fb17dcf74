"""A micro-batch as one rank sees it."""

from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from relax_core.modeling.packing import MicroBatch
from relax_megatron.layout import Groups


class Tokens:
    """Every layer gets this as its `attention_mask`, also when it is recomputed.

    The forest is padded and cut into a run for each context-parallel rank. Between the layers' matrix products, that
    run is cut again for the tensor-parallel ranks.
    """

    def __init__(self, micro_batch: MicroBatch, groups: Groups, *, recomputes: bool) -> None:
        assert micro_batch.forest
        self.inputs, self.forest, self.recomputes = micro_batch.staged(), micro_batch.forest, recomputes
        self.for_reference = False  # which chooses its own experts, and predicts only the next token
        self._tp, self._cp = groups.megatron.tp, groups.megatron.cp
        self.count = micro_batch.tokens
        self.per_rank = -(-self.count // groups.stage.size)
        self.padded = self.per_rank * groups.stage.size
        self.is_whole = self._cp.size() == 1 and self.padded == self.count  # inside the attention
        self.ids = self.context_share(self.inputs.ids)
        self.rotary: Any = None  # what the bridge's `rotary` module gives

        # Which of the head's rows are among this rank's tokens, and where.
        rows = self.inputs.rows - self._cp.rank() * len(self.ids)
        self.own = torch.arange(len(rows), device=rows.device)
        if self._cp.size() > 1:
            self.own = self.own[(rows >= 0) & (rows < len(self.ids))]
        # The head needs two rows even on a rank that has none.
        self.rows = padded(rows[self.own], max(2, len(self.own)))
        self.targets = padded(self.inputs.targets[self.own], len(self.rows))

    def context_share(self, values: Tensor, fill: int = 0) -> Tensor:
        """From a value for each of the forest's tokens to those that the embedding and the attention's inputs have."""
        return padded(values, self.padded, fill).chunk(self._cp.size())[self._cp.rank()]

    def sequence_share(self, values: Tensor, fill: int = 0) -> Tensor:
        """The same, for the tokens of a layer's input, its norms and its router."""
        return self.context_share(values, fill).chunk(self._tp.size())[self._tp.rank()]

    def gathered(self, values: Tensor) -> Tensor:
        """Equally long values from each rank of the stage, in the order of their shares. Gradients are summed."""
        for group in (self._tp, self._cp):
            values = gather_from_sequence_parallel_region(values, group=group)
        return values


def padded(values: Tensor, length: int, fill: int = 0) -> Tensor:
    if len(values) == length:
        return values
    return torch.cat([values, values.new_full((length - len(values), *values.shape[1:]), fill)])
