"""Runs the model over the KV cache, on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relax_core.builtin.engine.cache import KvCache
from relax_core.builtin.engine.sampling import Rows, Sampler, needs_nucleus
from relax_core.builtin.engine.sequence import Sequence
from relax_core.interfaces.bridge import Attention, LanguageModel
from relax_core.modeling.attention import Tile
from relax_core.modeling.forest import Forest
from relax_core.modeling.media_layout import MediaLayout
from relax_core.modeling.routing import Routing
from relax_core.samples import Ids, upload

# Neighbours in the batch are mostly one group, whose prompt a tile reads once.
SEQUENCES_PER_TILE = 16


class Decoded(NamedTuple):
    """Each is [sequences, steps, ...]. The experts are those of the token that a step read."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    experts: np.ndarray | None


class Runner:
    burst = 1  # decode steps between two looks at the tokens
    prefill_tokens = 2048

    def __init__(self, model: LanguageModel, cache: KvCache, vocab_size: int, routing: Routing | None = None) -> None:
        self.model, self.cache, self.device, self.routing = model, cache, cache.device, routing
        self.sampler = Sampler(vocab_size, cache.device)

    def prefill(self, forest: Forest, attention: Attention, cells: Ids, media: MediaLayout | None = None) -> None:
        """Write the keys and values of the forest's tokens to `cells`."""
        ids, positions, at = (upload(x.astype(np.int64), self.device) for x in (forest.ids, forest.positions, cells))
        if media:
            self.model.hidden_with_media(ids, media.staged(self.device), self.storing(attention, at))
        else:
            self.model.hidden(ids, positions, self.storing(attention, at))

    def storing(self, attention: Attention, cells: Tensor) -> Attention:
        def attend(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
        ) -> Tensor:
            self.cache.stores[layer].index_copy_(0, cells, torch.stack([k, v], 1))
            return attention(layer, q, k, v, scale, window, softcap)

        return attend

    def decode(self, sequences: list[Sequence], steps: int) -> Decoded:
        rows = Rows.of(sequences, self.device)
        cells = torch.tensor([int(sequence.cells[sequence.length - 1]) for sequence in sequences], device=self.device)
        attention = self.storing(_CachedAttention(sequences, self.cache), cells)
        tokens, logprobs = self.next_tokens(rows, attention, nucleus=needs_nucleus(sequences))
        experts = self.routing.chosen()[:, None].numpy() if self.routing else None
        return Decoded(tokens[:, None].tolist(), logprobs[:, None].tolist(), experts)

    def next_tokens(self, rows: Rows, attention: Attention, *, nucleus: bool) -> tuple[Tensor, Tensor]:
        positions = rows.positions + rows.shifts if self.model.has_mrope else rows.positions
        hidden = self.model.hidden(rows.tokens, positions, attention)
        return self.sampler(self.model.logits(hidden), rows, nucleus=nucleus)

    def weights_moved(self) -> None:
        pass


class _CachedAttention:
    def __init__(self, sequences: list[Sequence], cache: KvCache) -> None:
        self._stores = cache.stores
        starts = range(0, len(sequences), SEQUENCES_PER_TILE)
        self._tiles = [_tile(sequences[start : start + SEQUENCES_PER_TILE], cache.device) for start in starts]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        outputs = []
        for tile, rows in zip(self._tiles, q.split(SEQUENCES_PER_TILE), strict=True):
            keys, values = self._stores[layer].index_select(0, tile.keys).unbind(1)
            outputs.append(tile.attend(rows, keys, values, scale, window, softcap))
        return torch.cat(outputs)


def _tile(sequences: list[Sequence], device: torch.device) -> Tile:
    lengths = np.array([sequence.length for sequence in sequences])
    cells = np.concatenate([sequence.cells[: sequence.length] for sequence in sequences])
    # Keys go in order of first use, so that sums do not depend on which cells happened to be free.
    _, first_use, key_of = np.unique(cells, return_index=True, return_inverse=True)
    order = first_use.argsort()
    visible = np.zeros((len(sequences), len(order)), bool)
    visible[np.repeat(np.arange(len(sequences)), lengths), key_of] = True
    positions = np.concatenate([np.arange(length) for length in lengths])
    arrays = (cells[first_use[order]], visible.take(order, axis=1), lengths - 1, positions[first_use[order]])
    return Tile(*(upload(array, device) for array in arrays))
