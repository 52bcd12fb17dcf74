"""The order in which rows are visited."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch


def _shuffled(count: int, seed: int, source: int, epoch: int) -> np.ndarray:
    rows = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.default_rng([seed, source, epoch]).shuffle(rows)
    return rows


def _as_ms_swift(count: int, seed: int, source: int, epoch: int) -> np.ndarray:
    """The dataset is shuffled once, and a sampler then permutes it for each epoch."""
    dataset_seed = np.random.RandomState(seed % 2**32).randint(0, np.iinfo(np.int32).max)
    sampled = torch.randperm(count, generator=torch.Generator().manual_seed(seed + epoch))
    return np.random.default_rng(dataset_seed).permutation(count)[sampled.numpy()]


PERMUTATIONS: dict[str, Callable[[int, int, int, int], Sequence[int] | np.ndarray]] = {
    "shuffled": _shuffled,
    "file": lambda count, *_: range(count),
    "ms-swift": _as_ms_swift,
}


class RowOrder[T]:
    """An endless stream that depends on the seed alone, and can be read from any visit on.

    Sources are interleaved rather than drawn at random, so that every step holds each in its proportion.
    """

    def __init__(
        self, sources: Mapping[str, Sequence[T]], weights: Mapping[str, float], seed: int, kind: str = "shuffled"
    ) -> None:
        self.visited = 0
        self._sources = list(sources.values())
        self._shares = [weights[name] / sum(weights.values()) for name in sources]
        self._seed, self._kind = seed, kind
        self._passes: dict[int, tuple[int, Sequence[int] | np.ndarray]] = {}

    def take(self, count: int) -> list[tuple[int, T]]:
        """The next rows, each with the number of its visit."""
        visits = range(self.visited, self.visited + count)
        self.visited = visits.stop
        return list(zip(visits, self.at(visits), strict=True))

    def at(self, visits: range) -> list[T]:
        # A source's k-th row is due at (k + 0.5) / share, so what was taken a little earlier is known outright.
        earlier = max(0, visits.start - 2 * len(self._shares))
        taken = [int(earlier * share + 0.5) for share in self._shares]
        rows = []
        for visit in range(sum(taken), visits.stop):
            source = min(range(len(taken)), key=lambda i: (taken[i] + 0.5) / self._shares[i])
            if visit >= visits.start:
                rows.append(self._row(source, taken[source]))
            taken[source] += 1
        return rows

    def _row(self, source: int, number: int) -> T:
        rows = self._sources[source]
        epoch, index = divmod(number, len(rows))
        if source not in self._passes or self._passes[source][0] != epoch:
            self._passes[source] = epoch, PERMUTATIONS[self._kind](len(rows), self._seed, source, epoch)
        return rows[int(self._passes[source][1][index])]
