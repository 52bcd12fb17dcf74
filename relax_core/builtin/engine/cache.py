"""The paged KV cache. A page, called a cell, is one token, so any common prefix can be shared."""

import numpy as np
import torch
from torch import Tensor, nn

from relax_core.interfaces.bridge import LanguageModel
from relax_core.samples import Ids

# Padding writes here, and no sequence reads it.
SCRATCH_CELL = 0
GROWTH = 1.5


class KvCache:
    """Starts empty and grows with use, up to `limit` tokens."""

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        self.device = device
        self.limit = 0
        self.stores: dict[nn.Module, Tensor] = {}  # each [cells, key or value, heads, size]
        self._users = np.ones(1, np.int32)

        def discover(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> Tensor:
            self.stores[layer] = store = k.new_zeros(1, 2, *k.shape[1:])
            # Kernels find the store through this, so growing it leaves compiled code and CUDA graphs valid.
            layer.relax_store_address = torch.tensor([store.data_ptr()], device=device)
            return q.contiguous()

        token = torch.zeros(1, dtype=torch.long, device=device)
        model.hidden(token, token, discover)
        self.bytes_per_token = sum(store.nbytes for store in self.stores.values())

    def make_room(self, count: int) -> bool:
        """Whether `count` cells are free, after growing if that helps."""
        used, size = int(np.count_nonzero(self._users)) - 1, len(self._users) - 1
        if size < used + count <= self.limit:
            self._grow(1 + min(self.limit, int(GROWTH * (used + count))))
        return used + count < len(self._users)

    def free_cells(self, count: int) -> Ids:
        """Cells that no sequence holds. They stay free until `hold`."""
        return np.flatnonzero(self._users == 0)[:count].astype(np.int32)

    def hold(self, cells: Ids) -> None:
        self._users[cells] += 1

    def release(self, cells: Ids) -> None:
        self._users[cells] -= 1

    def _grow(self, size: int) -> None:
        try:
            for layer, old in self.stores.items():
                store = old.new_empty(size, *old.shape[1:])
                store[: len(self._users)] = old[: len(self._users)]
                self.stores[layer] = store
                layer.relax_store_address.fill_(store.data_ptr())  # type: ignore[operator]
        except torch.OutOfMemoryError:
            return  # The scheduler makes do with the cells there are.
        self._users = np.pad(self._users, (0, size - len(self._users)))
