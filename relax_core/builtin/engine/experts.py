"""The experts of the tokens in the KV cache. Kept by cell, a step costs one write however many sequences it has."""

import numpy as np
import torch
from torch import Tensor

from relax_core.builtin.engine.cache import KvCache
from relax_core.modeling.routing import Routing
from relax_core.samples import Ids


class CellExperts:
    def __init__(self, routing: Routing, cache: KvCache) -> None:
        self._routing = routing
        # Only the pages that are written to take memory.
        self._experts = torch.empty(cache.limit + 1, *routing.shape, dtype=routing.dtype).numpy()
        self._on_device: list[tuple[Ids, Tensor]] = []

    def note_prefilled(self, cells: Ids) -> None:
        """Does not wait for the device."""
        self._on_device.append((cells, self._routing.chosen()))

    def note_decoded(self, cells: np.ndarray, experts: np.ndarray | None) -> None:
        self._experts[cells] = experts

    def at(self, cells: Ids) -> np.ndarray:
        while self._on_device:
            prefilled, experts = self._on_device.pop(0)
            self._experts[prefilled] = experts.cpu().numpy()
        return self._experts.take(cells, 0)
