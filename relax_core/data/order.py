"""The order in which rows are visited."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class RowOrder(Generic[T]):
    """An endless stream that depends on the seed alone. Each source is shuffled anew for every pass over it.

    Sources are interleaved rather than drawn at random, so that every step holds each in its proportion.
    """

    def __init__(self, sources: Mapping[str, Sequence[T]], weights: Mapping[str, float], seed: int) -> None:
        self._sources = list(sources.values())
        self._weights = [weights[name] for name in sources]
        self._seed = seed
        self._taken = [0] * len(sources)
        self._shuffled = [np.empty(0, int)] * len(sources)

    def take(self, count: int) -> list[tuple[int, T]]:
        """The next rows, each with the number of its visit."""
        return [(sum(self._taken), self._next()) for _ in range(count)]

    def _next(self) -> T:
        source = min(range(len(self._sources)), key=lambda i: (self._taken[i] + 0.5) / self._weights[i])
        rows = self._sources[source]
        epoch, index = divmod(self._taken[source], len(rows))
        if index == 0:
            self._shuffled[source] = np.random.default_rng([self._seed, source, epoch]).permutation(len(rows))
        self._taken[source] += 1
        return rows[self._shuffled[source][index]]
