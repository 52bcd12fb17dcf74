"""Continuous batching: admit what fits, decode, retire what finished, and preempt when the cache is full."""

from collections import deque

import numpy as np

from relax_core import RunError
from relax_core.builtin.engine.cache import SCRATCH_CELL, KvCache
from relax_core.builtin.engine.experts import CellExperts
from relax_core.builtin.engine.runner import Runner
from relax_core.builtin.engine.sequence import Sequence
from relax_core.modeling.attention import pack
from relax_core.modeling.media_layout import MediaLayout
from relax_core.samples import common_prefix


class PagedScheduler:
    """What it does depends on the requests and their tokens, never on timing."""

    def __init__(self, runner: Runner, cache: KvCache, max_batch: int) -> None:
        self._runner, self._cache, self._max_batch = runner, cache, max_batch
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._crowded = False
        self._experts = CellExperts(runner.routing, cache) if runner.routing else None

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def weights_moved(self) -> None:
        self._runner.weights_moved()

    def advance(self, version: int) -> list[Sequence]:
        while not self._crowded and (admitted := self._admit()):
            self._prefill(admitted)
        cells = self._reserve_steps()
        steps = cells.shape[1]
        tokens, logprobs, experts = self._runner.decode(self._running, steps)
        if self._experts:
            self._experts.note_decoded(cells, experts)
        finished = []
        for row, sequence in enumerate(self._running):
            first = sequence.length - 1
            sequence.extend(tokens[row], logprobs[row], version)
            if sequence.finished:
                self._release(sequence, first + steps)
                finished.append(sequence)
        if finished:
            self._running = [sequence for sequence in self._running if not sequence.finished]
            self._crowded = False
        return finished

    def _admit(self) -> list[Sequence]:
        """The next waiting sequences that fit the batch, the cache and one prefill."""
        admitted: list[Sequence] = []
        cells = 0
        while self._waiting and (batch := len(self._running) + len(admitted)) < self._max_batch:
            ids = self._waiting[0].cached_ids
            new = len(ids) - (common_prefix(admitted[-1].cached_ids, ids) if admitted else 0)
            if admitted and new and cells + new > self._runner.prefill_tokens:
                break
            if not self._cache.make_room(cells + new + batch * self._runner.burst + 1):
                break
            cells += new
            admitted.append(self._waiting.popleft())
        return admitted

    def _prefill(self, sequences: list[Sequence]) -> None:
        forest, attention = pack([sequence.cached_ids for sequence in sequences], self._cache.device)
        cells = np.full(len(forest.ids), SCRATCH_CELL, np.int32)
        cells[: forest.size] = self._cache.free_cells(forest.size)
        for sequence, path in zip(sequences, forest.paths, strict=True):
            sequence.cells[: len(path)] = cells[path]
            self._cache.hold(cells[path])
        media = MediaLayout.of([sequence.request.media for sequence in sequences], forest.paths, forest.positions)
        self._runner.prefill(forest, attention, cells, media)
        if self._experts:
            self._experts.note_prefilled(cells)
        self._running += sequences

    def _release(self, sequence: Sequence, held: int) -> None:
        if self._experts:
            sequence.note_experts(self._experts.at(sequence.cells[: sequence.length - 1]), 0)
        self._cache.release(sequence.cells[:held])

    def _reserve_steps(self) -> np.ndarray:
        """Give each running sequence cells for the next steps. The newest give way, and are recomputed later."""
        while self._running:
            steps = min(self._runner.burst, *(sequence.room for sequence in self._running))
            if self._cache.make_room(steps * len(self._running)):
                cells = self._cache.free_cells(steps * len(self._running))
                self._cache.hold(cells)
                for sequence, its_cells in zip(self._running, cells.reshape(-1, steps), strict=True):
                    sequence.cells[sequence.length - 1 :][:steps] = its_cells
                return cells.reshape(-1, steps)
            newest = self._running.pop()
            self._release(newest, newest.length - 1)
            self._waiting.appendleft(newest)
            self._crowded = True
        raise RunError("There is no memory left to sample even one reply. Lower backend.micro_batch_tokens.")
