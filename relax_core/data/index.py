"""Where each row of some files lies. It is kept on disk, so memory does not grow with the rows."""

import itertools
import mmap
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from relax_core.data.files import DataFile
from relax_core.data.formats import Entry, Reader
from relax_core.data.formats.csv import CsvReader
from relax_core.data.formats.json import JsonReader
from relax_core.data.formats.lines import LinesReader
from relax_core.data.record import Record
from relax_core.errors import UserError

TEXT_READERS: dict[str, type[JsonReader | CsvReader | LinesReader]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonReader),
    **dict.fromkeys((".csv", ".tsv"), CsvReader),
    ".txt": LinesReader,
}
SUFFIXES = (*TEXT_READERS, ".parquet")
ENTRY = np.dtype([(name, np.int64) for name in Entry._fields])


class Index:
    def __init__(self, files: tuple[DataFile, ...]) -> None:
        self._files = files
        self._readers: list[Reader] = []
        self._starts = [0]  # each file's first row, then the end
        try:
            self._entries, blocks = self._scratch_file(), self._scratch_file()
            for file in files:
                self._readers.append(reader := _reader(file, blocks))
                self._entries.writelines(reader.scan())
                self._starts.append(self._entries.tell() // ENTRY.itemsize)
            self._entries.flush()
        except OSError as error:
            raise UserError(f"Cannot index {files[0].name}: {error}. Set TMPDIR to a folder with room.") from error

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return index_of, (self._files,)

    def rows_by_file(self, rows: range) -> dict[Path, range]:
        """`rows` as counted within each file."""
        return {
            file.path.resolve(): range(max(rows.start, start) - start, min(rows.stop, end) - start)
            for file, (start, end) in zip(self._files, itertools.pairwise(self._starts), strict=True)
        }

    def entries(self, rows: np.ndarray) -> np.ndarray:
        # Mapped anew each time, or the pages that were read would add up in the process.
        return np.frombuffer(mmap.mmap(self._entries.fileno(), 0, access=mmap.ACCESS_READ), ENTRY)[rows]

    def read(self, rows: np.ndarray) -> Iterator[Record]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        unread = map(Entry._make, self.entries(rows).tolist())
        for owner, run in itertools.groupby(owners.tolist()):
            file, entries = self._files[owner], [next(unread) for _ in run]
            folder = file.folder
            for entry, columns in zip(entries, self._readers[owner].read(entries), strict=True):
                yield Record(file.place(entry.number), columns, folder)

    def _scratch_file(self) -> BinaryIO:
        """It has no name, so the system frees it however the process ends. Forked workers inherit it."""
        scratch = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, scratch.raw.close)
        return scratch


_in_use: weakref.WeakValueDictionary[tuple[DataFile, ...], Index] = weakref.WeakValueDictionary()


def index_of(files: tuple[DataFile, ...]) -> Index:
    """Slices of the same files share an index, as does a table unpickled where its index is already open."""
    if (index := _in_use.get(files)) is None:
        index = _in_use[files] = Index(files)
    return index


def _reader(file: DataFile, blocks: BinaryIO) -> Reader:
    if file.suffix in TEXT_READERS:
        return TEXT_READERS[file.suffix](file)
    from relax_core.data.formats.parquet import ParquetReader  # Only Parquet pays for importing Arrow.

    return ParquetReader(file, blocks)
