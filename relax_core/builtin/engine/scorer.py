"""Scores tokens in this process, on a thread of its own. Queries are packed, so shared prefixes run once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relax_core import RunError
from relax_core.errors import describe
from relax_core.interfaces.bridge import LanguageModel, OutputLayer
from relax_core.interfaces.engine import Query, Scorer, Scores
from relax_core.job import Job
from relax_core.modeling import scorer
from relax_core.modeling.compiling import compile_blocks
from relax_core.modeling.forest import filler
from relax_core.modeling.heads import Head, tempered
from relax_core.modeling.packing import MicroBatch, Packing
from relax_core.modeling.placement import CPU_TOKENS, GPU_TOKENS
from relax_core.samples import Sample, upload

LOGITS_PER_CHUNK = {"cuda": 2**27, "cpu": 2**24}


class _Asked(NamedTuple):
    query: Query
    future: Future[Scores]


class _CandidateHead(Head):
    """Gives the log-probs of each row's target and then of `candidates`, as "logp"."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.candidates = np.empty(0, np.int64)

    def attach(self, model: OutputLayer, *, compiles: bool) -> None:
        self._logits = model.logits

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        candidates = upload(self.candidates, targets.device).expand(len(targets), -1)
        wanted = torch.cat([targets[:, None], candidates], 1)
        rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] // self.vocab_size)
        chunks = [
            tempered(self._logits(states), self.vocab_size, 1.0).log_softmax(-1).gather(1, ids)
            for states, ids in zip(hidden.split(rows), wanted.split(rows), strict=True)
        ]
        return {"logp": torch.cat(chunks)}


class EmbeddedScorer(Scorer):
    def __init__(self, job: Job, model: LanguageModel, max_length: int) -> None:
        self._key, self._max_length = job.engine_key, max_length
        self._head = _CandidateHead(job.model.vocab_size)
        self._model = scorer.Scorer(model, self._head, compiles=False)
        self._packing = Packing(GPU_TOKENS if job.on_gpu else CPU_TOKENS, model.packs, job.device)
        # Which calls wait together is a matter of timing, and rounding depends on the batch.
        self._merges_calls = not job.deterministic
        self._stream = torch.cuda.Stream(job.device) if job.on_gpu else None
        self._lock = threading.Lock()
        self._calls: list[list[_Asked]] = []
        self._closed = False
        self._thread = ThreadPoolExecutor(1, "scorer")
        if job.on_gpu:
            torch.cuda.synchronize()
            if job.compiles:
                compile_blocks(model)
            # Compile now, while no other thread runs a model.
            self._start(self._packing.of([_sample(Query(ids, 1)) for ids in filler(GPU_TOKENS // 4)]))()

    def score(self, queries: Sequence[Query]) -> list[Future[Scores]]:
        for query in queries:
            if not 0 < query.start <= len(query.ids) <= self._max_length:
                raise ValueError(f"A query needs a start above 0, within its at most {self._max_length} tokens.")
            ids = np.append(query.ids, np.array(query.candidates, np.int32))
            if ids.min() < 0 or ids.max() >= self._head.vocab_size:
                raise ValueError(f"A query has an id outside the model's {self._head.vocab_size} tokens.")
        call = [_Asked(query, Future()) for query in queries]
        with self._lock:
            self._require_open()
            # Neighbours in this order share the most.
            self._calls.append(sorted(call, key=lambda asked: asked.query.ids.tobytes()))
            self._thread.submit(self._take_turn)
        return [asked.future for asked in call]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._thread.shutdown()

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The scorer was closed.")

    def _take_turn(self) -> None:
        with self._lock:
            count = len(self._calls) if self._merges_calls else 1
            calls, self._calls = self._calls[:count], self._calls[count:]
        waiting = deque(chain(*calls))
        candidates = sorted({token for asked in waiting for token in asked.query.candidates})
        self._head.candidates = np.array(candidates, np.int64)
        try:
            started = map(self._start, self._packing.in_order([_sample(a.query) for a in call] for call in calls))
            # A GPU gets its next micro-batch before it is asked for the last one's answers, and so never waits.
            for answers in _one_ahead(started):
                for rows in answers():
                    query, future = waiting[0]
                    steps, columns = len(query.ids) - query.start, 1 + np.searchsorted(candidates, query.candidates)
                    future.set_result(Scores(rows[:steps, 0].copy(), rows[steps, columns]))
                    waiting.popleft()
        except Exception as error:
            failure = error if isinstance(error, RunError) else RunError(f"{self._key}: {describe(error)}")
            for asked in waiting:
                asked.future.set_exception(failure)

    def _start(self, micro_batch: MicroBatch) -> Callable[[], np.ndarray]:
        """The function returned waits for the log-probs."""
        self._require_open()
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            logp = self._model(micro_batch)["logp"].to("cpu", non_blocking=True)
        copied = self._stream.record_event() if self._stream else None

        def result() -> np.ndarray:
            if copied:
                copied.synchronize()
            return logp.numpy()

        return result


def _one_ahead[T](items: Iterable[T]) -> Iterator[T]:
    """Each item comes once the next has been made."""
    held: list[T] = []
    for item in items:
        yield from held
        held = [item]
    yield from held


def _sample(query: Query) -> Sample:
    """With one more token, in whose place the candidates are read."""
    ids = np.append(query.ids, np.int32(0)).astype(np.int32, copy=False)
    return Sample(ids, np.arange(len(ids)) >= query.start)
