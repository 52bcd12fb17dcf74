"""Cuts samples into micro-batches, and lays each out as the arrays that a model reads."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_core.interfaces.bridge import Attention
from relax_core.media import MediaInputs
from relax_core.modeling.attention import attention_over, forest_of
from relax_core.modeling.media_layout import MediaLayout
from relax_core.samples import Batch, Ids, Sample, common_prefix, step_mask, upload


@dataclass(frozen=True)
class Inputs:
    """A micro-batch on its device."""

    ids: Tensor  # [tokens], or [samples, tokens] for a model that does not pack
    positions: Tensor
    attention: Attention | None
    rows: Tensor  # the tokens at which the head runs
    targets: Tensor  # the token that follows each
    layout: Tensor  # [samples, steps]: which of those rows each trained token is
    batch: Batch
    media: MediaInputs | None
    experts: Tensor | None  # as `experts_along` lays them out


class MicroBatch:
    """Building one needs no device, so a data worker can do it."""

    def __init__(self, samples: Sequence[Sample], device: torch.device, *, packed: bool) -> None:
        self.samples, self._device = samples, device
        inputs = [sample.inputs for sample in samples]
        self.forest = forest_of([sample.keys for sample in samples], device) if packed else None
        if self.forest:
            self._ids, self._positions, paths = self.forest.ids, self.forest.positions, self.forest.paths
        else:
            present = step_mask([len(ids) for ids in inputs])
            self._ids, self._positions = np.zeros(present.shape, np.int32), np.indices(present.shape, np.int32)[1, ...]
            self._ids[present] = np.concatenate(inputs).clip(0)
            paths = [row * len(present[0]) + np.arange(len(ids)) for row, ids in enumerate(inputs)]
        self._media = MediaLayout.of([sample.media for sample in samples], paths, self._positions)
        self._experts = experts_along(samples, paths, self._ids.size)

        rows = np.concatenate([path[s.trained[1 : len(path) + 1]] for s, path in zip(samples, paths, strict=True)])
        targets = np.concatenate([sample.ids[sample.trained] for sample in samples])
        # Replies that start alike ask the head the same question.
        pairs, answer_of = np.unique(rows.astype(np.int64) << 32 | targets, return_inverse=True)
        self._pairs = np.resize(pairs, max(len(pairs), 2))  # The compiler treats a single row as a shape of its own.
        mask = step_mask([sample.steps for sample in samples])
        self._layout = np.zeros(mask.shape, np.int64)
        self._layout[mask] = answer_of
        self._staged: Inputs | None = None

    @property
    def tokens(self) -> int:
        return self._ids.size

    def staged(self) -> Inputs:
        """The first call starts the copy to the device, on the current stream."""
        if self._staged is None:
            device = self._device
            arrays = (self._ids, self._positions, self._pairs >> 32, self._pairs & 0xFFFFFFFF, self._layout)
            ids, positions, rows, targets, layout = (upload(array.astype(np.int64), device) for array in arrays)
            attention = attention_over(self.forest, device) if self.forest else None
            batch, media = Batch.of(self.samples, device), self._media.staged(device) if self._media else None
            experts = None if self._experts is None else upload(self._experts, device)
            self._staged = Inputs(ids, positions, attention, rows, targets, layout, batch, media, experts)
        return self._staged


def experts_along(samples: Sequence[Sample], paths: Sequence[np.ndarray], tokens: int) -> NDArray[np.int16] | None:
    """The samples' experts at their `paths`, as [tokens, MoE layers, top_k]. Elsewhere -1: the router chooses."""
    routed = [(path, s.experts) for s, path in zip(samples, paths, strict=True) if s.experts is not None and len(path)]
    if not routed:
        return None
    laid_out, done = np.full((tokens, *routed[0][1].shape[1:]), -1, np.int16), 0
    # In this order, what a sample does not share with an earlier one is a single run.
    for path, experts in sorted(routed, key=lambda pair: pair[0][-1]):
        new, done = experts[path.searchsorted(done) : len(path)], path[-1] + 1
        laid_out[done - len(new) : done] = new
    return laid_out


@dataclass(frozen=True)
class Packing:
    """How a backend wants its micro-batches."""

    budget: int  # tokens
    packed: bool  # as a forest; else padded
    device: torch.device

    def of(self, samples: Sequence[Sample]) -> MicroBatch:
        return MicroBatch(samples, self.device, packed=self.packed)

    def in_order(self, groups: Iterable[Sequence[Sample]]) -> Iterator[MicroBatch]:
        """Reads `groups` no further ahead than needed. Only a group that is over the budget by itself is split."""
        batch: list[Sample] = []
        used = empty = _PackedSize() if self.packed else _PaddedSize()
        for group in groups:
            for part in [group] if empty.plus(group).tokens <= self.budget else [[sample] for sample in group]:
                if batch and used.plus(part).tokens > self.budget:
                    yield self.of(batch)
                    batch, used = [], empty
                batch += part
                used = used.plus(part)
        if batch:
            yield self.of(batch)

    def balanced(self, groups: Sequence[Sequence[Sample]]) -> list[MicroBatch]:
        """As few micro-batches as the budget allows, of about one size. No group is split."""
        if not self.packed:
            return self._by_length(groups)
        sizes = [_PackedSize().plus(group).tokens for group in groups]
        count = -(-sum(min(size, self.budget) for size in sizes) // self.budget)
        while True:
            shares = deal(sizes, count)
            if all(len(share) < 2 or sum(sizes[index] for index in share) <= self.budget for share in shares):
                return [self.of([sample for index in share for sample in groups[index]]) for share in shares if share]
            count += 1 + count // 16

    def _by_length(self, groups: Sequence[Sequence[Sample]]) -> list[MicroBatch]:
        batches: list[list[Sample]] = []
        for group in sorted(groups, key=lambda group: _PaddedSize().plus(group).longest):
            if not batches or _PaddedSize().plus([*batches[-1], *group]).tokens > self.budget:
                batches.append([])
            batches[-1] += group
        return [self.of(batch) for batch in batches]


def deal(sizes: Sequence[int], count: int) -> list[list[int]]:
    """The indices of `sizes` in `count` shares with about equal sums: the largest first, each to the smallest share."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, share = loads[0]
        shares[share].append(index)
        heapq.heapreplace(loads, (load + sizes[index], share))
    return [sorted(share) for share in shares]


@dataclass(frozen=True)
class _PackedSize:
    """An upper bound: it counts only what a sample shares with the one before it."""

    tokens: int = 0
    last: Ids | None = None

    def plus(self, samples: Sequence[Sample]) -> "_PackedSize":
        tokens, last = self.tokens, self.last
        for sample in samples:
            keys = sample.keys
            tokens, last = tokens + len(keys) - (0 if last is None else common_prefix(last, keys)), keys
        return _PackedSize(tokens, last)


@dataclass(frozen=True)
class _PaddedSize:
    rows: int = 0
    longest: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.longest

    def plus(self, samples: Sequence[Sample]) -> "_PaddedSize":
        return _PaddedSize(self.rows + len(samples), max([self.longest, *(len(s.inputs) for s in samples)]))
