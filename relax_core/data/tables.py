"""Random access to the rows that a data path names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relax_core.data.files import find_files
from relax_core.data.index import SUFFIXES, Index, index_of
from relax_core.data.record import Record
from relax_core.errors import UserError

__all__ = ["Record", "Table", "open_table"]

SLICE = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]")


@dataclass(frozen=True)
class Table:
    """Forked workers share its index. Any other process that unpickles it scans the files again."""

    index: Index
    rows: range  # of all the files, end to end

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: Sequence[int]) -> list[Record]:
        return list(self.index.read(self._unsliced(indices)))

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        """About how many bytes each row has."""
        return self.index.entries(self._unsliced(indices))["size"].copy()

    def rows_shared_with(self, other: "Table") -> int:
        """How many rows both take from the same place of the same file."""
        mine, theirs = self.index.rows_by_file(self.rows), other.index.rows_by_file(other.rows)
        pairs = [(mine[path], theirs[path]) for path in mine.keys() & theirs.keys()]
        return sum(max(0, min(one.stop, two.stop) - max(one.start, two.start)) for one, two in pairs)

    def _unsliced(self, indices: Sequence[int]) -> np.ndarray:
        rows = np.asarray(indices, np.int64)
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"The table has {len(self)} rows.")
        return rows + self.rows.start


def open_table(path: str) -> Table:
    """`path` is a file, a glob or a hub dataset, and may end in `@[start:end]`. A table is never empty."""
    name, sliced, bounds = path.partition("@[")
    match = SLICE.fullmatch(bounds if sliced else ":]")
    if not match:
        raise UserError(f"{path}: a slice is written @[start:end], as in {name}@[0:1000].")
    index = index_of(find_files(name, SUFFIXES))
    rows = range(len(index))[slice(*(int(bound) if bound else None for bound in match.groups()))]
    if not rows:
        raise UserError(f"{path} has no rows." + (f" Without the slice it has {len(index)}." if index else ""))
    return Table(index, rows)
