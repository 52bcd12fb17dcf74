"""Random access to the rows that a data path names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relax_core.data.files import find_files
from relax_core.data.record import Record
from relax_core.data.spool import INDEXERS, Spool
from relax_core.errors import UserError

__all__ = ["Record", "Table", "open_table"]

SLICE = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]")


@dataclass(frozen=True)
class Table:
    """Cheap to pickle, and safe to use from forked workers."""

    spools: tuple[Spool, ...]
    rows: range  # of all the files, end to end

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: Sequence[int]) -> list[Record]:
        records = {
            position: Record(place, columns, spool.source.parent)
            for spool, positions, rows in self._by_file(indices)
            for position, (place, columns) in zip(positions.tolist(), spool.read(rows), strict=True)
        }
        return [records[position] for position in range(len(indices))]

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        """About how many bytes each row has."""
        sizes = np.zeros(len(indices), np.int64)
        for spool, positions, rows in self._by_file(indices):
            sizes[positions] = spool.entries(rows)["size"]
        return sizes

    def _by_file(self, indices: Sequence[int]) -> Iterator[tuple[Spool, np.ndarray, np.ndarray]]:
        """Each file that is asked for, with the positions in `indices` that are its own and their rows in it."""
        rows = np.asarray(indices, np.int64) + self.rows.start
        if ((rows < self.rows.start) | (rows >= self.rows.stop)).any():
            raise IndexError(f"The table has {len(self)} rows.")
        starts = np.cumsum([0, *(spool.count for spool in self.spools)])
        files = np.searchsorted(starts, rows, side="right") - 1
        for file in np.unique(files):
            positions = np.flatnonzero(files == file)
            yield self.spools[file], positions, rows[positions] - starts[file]


def open_table(path: str) -> Table:
    """`path` is a file, a glob or a hub dataset, and may end in `@[start:end]`. A table is never empty."""
    name, sliced, bounds = path.partition("@[")
    match = SLICE.fullmatch(bounds if sliced else ":]")
    if not match:
        raise UserError(f"{path}: a slice is written @[start:end], as in {name}@[0:1000].")
    spools = tuple(Spool.of(file) for file in find_files(name, INDEXERS))
    total = sum(spool.count for spool in spools)
    rows = range(total)[slice(*(int(bound) if bound else None for bound in match.groups()))]
    if not rows:
        raise UserError(f"{path} has no rows." + (f" Without the slice it has {total}." if total else ""))
    return Table(spools, rows)
