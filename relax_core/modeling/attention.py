"""Attention over a packed forest, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relax_core.interfaces.bridge import Attention
from relax_core.modeling.forest import ROW_BLOCK, Forest
from relax_core.samples import Ids, upload

QUERIES_PER_TILE = 128


@dataclass
class Tile:
    """A run of queries with only the keys that one of them can see."""

    keys: Tensor  # [keys]: indices
    visible: Tensor  # [queries, keys]
    query_positions: Tensor
    key_positions: Tensor

    @cached_property
    def bias(self) -> Tensor:
        return torch.zeros(self.visible.shape, device=self.visible.device).masked_fill_(~self.visible, -torch.inf)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        """`k` and `v` are already gathered at `keys`."""
        bias = self.bias.to(q.dtype)
        if window:
            bias = bias.masked_fill(self.query_positions[:, None] - self.key_positions >= window, -torch.inf)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        if not softcap:
            return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)[0].transpose(0, 1)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap + bias
        return (scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v)[0].transpose(0, 1)


class TiledAttention:
    """The portable path: masked SDPA, a tile at a time, so that unrelated samples cost nothing."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        self._tiles = []
        for start in range(0, len(forest.ids), QUERIES_PER_TILE):
            queries = np.arange(start, min(start + QUERIES_PER_TILE, len(forest.ids)))
            keys = np.flatnonzero(forest.ends[: queries[-1] + 1] > start)
            visible = (keys <= queries[:, None]) & (queries[:, None] < forest.ends[keys])
            arrays = (keys, visible, forest.positions[queries], forest.positions[keys])
            self._tiles.append(Tile(*(upload(array, device) for array in arrays)))

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        return torch.cat(
            [
                tile.attend(rows, k.index_select(0, tile.keys), v.index_select(0, tile.keys), scale, window, softcap)
                for tile, rows in zip(self._tiles, q.split(QUERIES_PER_TILE), strict=True)
            ]
        )


def forest_of(sequences: Sequence[Ids], device: torch.device) -> Forest:
    return Forest.of(sequences, ROW_BLOCK if device.type == "cuda" else 1)


def attention_over(forest: Forest, device: torch.device) -> Attention:
    """The fastest that the device has."""
    if device.type != "cuda":
        return TiledAttention(forest, device)
    from relax_core.modeling.forest_kernels import KernelAttention

    return KernelAttention(forest, device)


def pack(sequences: Sequence[Ids], device: torch.device) -> tuple[Forest, Attention]:
    forest = forest_of(sequences, device)
    return forest, attention_over(forest, device)
