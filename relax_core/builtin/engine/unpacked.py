"""Sampling for a model that does not pack: it keeps its own state, and takes prompts of one length at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_core.builtin.engine.sampling import Rows, Sampler, needs_nucleus
from relax_core.builtin.engine.sequence import Sequence
from relax_core.interfaces.bridge import LanguageModel
from relax_core.modeling.media_layout import MediaLayout
from relax_core.modeling.routing import Routing


class UnpackedScheduler:
    def __init__(
        self, model: LanguageModel, device: torch.device, vocab_size: int, max_batch: int, routing: Routing | None
    ) -> None:
        self._model, self._device, self._max_batch, self._routing = model, device, max_batch, routing
        self._sampler = Sampler(vocab_size, device)
        self._waiting: list[Sequence] = []
        self._batch: list[Sequence] = []
        self._state: Any = None

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def weights_moved(self) -> None:
        pass

    def advance(self, version: int) -> list[Sequence]:
        if not self._batch:
            shape = (self._waiting[0].length, self._waiting[0].room)
            self._batch = [s for s in self._waiting if (s.length, s.room) == shape][: self._max_batch]
            self._waiting = [sequence for sequence in self._waiting if sequence not in self._batch]
        # Finished rows stay in the batch, as padding, since a model's state cannot be cut apart in general.
        length = max(sequence.length for sequence in self._batch)
        logits, self._state = self._next(np.stack([sequence.ids[:length] for sequence in self._batch]))
        drawn = self._sampler(logits, Rows.of(self._batch, self._device), nucleus=needs_nucleus(self._batch))
        live = [row for row in zip(self._batch, *(x.tolist() for x in drawn), strict=True) if not row[0].finished]
        for sequence, token, logprob in live:
            sequence.extend([token], [logprob], version)
        if self._routing:
            experts = self._routing.chosen().unflatten(0, (len(self._batch), -1)).cpu().numpy()
            for sequence, its_experts in zip(self._batch, experts, strict=True):
                if sequence.length > length:
                    sequence.note_experts(its_experts, length - len(its_experts))
        if all(sequence.finished for sequence in self._batch):
            self._batch, self._state = [], None
        return [sequence for sequence, _, _ in live if sequence.finished]

    def _next(self, ids: np.ndarray) -> tuple[Tensor, Any]:
        tokens = torch.from_numpy(ids).to(self._device, torch.long)
        if self._state is None:
            paths, positions = list(np.arange(ids.size).reshape(ids.shape)), np.indices(ids.shape)[1, ...]
            if media := MediaLayout.of([sequence.request.media for sequence in self._batch], paths, positions):
                return self._model.unpacked_first(tokens, media.staged(self._device))
        return self._model.unpacked_next(tokens, self._state)
