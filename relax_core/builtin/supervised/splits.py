"""The rows of a config, as training and held-out sets. A row is read only when it is asked for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from relax_core import UserError
from relax_core.config import Config, DataConfig
from relax_core.data.tables import Record, Table, open_table

READ_BATCH = 256


class Address(NamedTuple):
    source: int
    row: int


@dataclass(frozen=True)
class Remaining(Sequence[Address]):
    """A source's rows without the held-out ones, and without a list of them in memory."""

    source: int
    size: int
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # sorted

    def __len__(self) -> int:
        return self.size - len(self.held_out)

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return Address(self.source, index + int(self._kept_before.searchsorted(index, side="right")))

    @cached_property
    def _kept_before(self) -> np.ndarray:
        return self.held_out - np.arange(len(self.held_out))


class Splits:
    def __init__(self, config: Config, *, training: bool = True) -> None:
        data, sources = config.data, config.sources(training=training)
        self.weights = {name: source.weight for name, source in sources.items()}
        self._tables: list[Table] = [open_table(source.path) for source in sources.values()]
        self._settings = [replace(data, prompt_key=s.prompt_key, label_key=s.label_key) for s in sources.values()]

        # The choice ignores the run's seed, so that runs can be compared.
        starts = np.cumsum([0, *map(len, self._tables)])
        chosen = np.sort(np.random.default_rng(0).choice(starts[-1], min(config.eval.holdout, starts[-1]), False))
        self.train: dict[str, Remaining] = {}
        self.held_out: Sequence[Address] = []
        for index, name in enumerate(sources):
            rows = chosen[(starts[index] <= chosen) & (chosen < starts[index + 1])] - starts[index]
            self.train[name] = Remaining(index, len(self._tables[index]), rows)
            self.held_out = [*self.held_out, *(Address(index, row) for row in rows.tolist())]
            if not self.train[name]:
                raise UserError(f"eval.holdout leaves nothing to train on in {name or 'data.path'}.")
        self.also_trained = 0  # of the rows of eval.path
        if config.eval.path:
            self._tables.append(open_table(config.eval.path))
            self._settings.append(data)
            self.held_out = Remaining(len(sources), len(self._tables[-1]))
            self.also_trained = max(map(self._tables[-1].rows_shared_with, self._tables[:-1]), default=0)

    @property
    def training_rows(self) -> int:
        return sum(map(len, self.train.values()))

    @property
    def rows(self) -> int:
        return sum(map(len, self._tables))

    def all(self) -> Iterator[Address]:
        """Every row, held out or not, in the files' order."""
        return self._rows_of(range(len(self._tables)))

    def taught_and_not(self) -> tuple[Iterator[Address], Iterator[Address]]:
        """The rows of the training files, and those of eval.path."""
        return self._rows_of(range(len(self.train))), self._rows_of(range(len(self.train), len(self._tables)))

    def _rows_of(self, sources: range) -> Iterator[Address]:
        return (Address(source, row) for source in sources for row in range(len(self._tables[source])))

    def read(self, addresses: Sequence[Address]) -> list[tuple[Record, DataConfig]]:
        """Each row, with the settings of its source."""
        records = {
            Address(source, row): record
            for source, rows in _by_source(addresses).items()
            for row, record in zip(rows, self._tables[source].read(rows), strict=True)
        }
        return [(records[address], self._settings[address.source]) for address in addresses]

    def stream(self, addresses: Iterable[Address]) -> Iterator[tuple[Record, DataConfig]]:
        remaining = iter(addresses)
        while batch := list(islice(remaining, READ_BATCH)):
            yield from self.read(batch)

    def sizes(self, addresses: Sequence[Address]) -> list[int]:
        sizes = {source: iter(self._tables[source].sizes(rows)) for source, rows in _by_source(addresses).items()}
        return [int(next(sizes[address.source])) for address in addresses]


def _by_source(addresses: Sequence[Address]) -> dict[int, list[int]]:
    rows: dict[int, list[int]] = {}
    for address in addresses:
        rows.setdefault(address.source, []).append(address.row)
    return rows
