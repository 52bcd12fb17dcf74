"""Makes one file readable at random: an index of its rows, and a copy of them if they cannot be read in place.

Both are cached under the hash of the file's content, so ranks and later runs share them.
"""

import hashlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from relax_core.data.files import open_file
from relax_core.data.text_formats import csv_rows, has_object_per_line, json_values, line_spans, parse_row, place_of
from relax_core.errors import UserError

VERSION = 1  # Raise it when the same file would give another index or copy.

# A row is the `item`th of the block at `start`. Only Parquet's blocks hold more than one.
ENTRY = np.dtype([(name, "<i8") for name in ("number", "start", "length", "item", "size")])
pack_entry = struct.Struct("<5q").pack

# Writes the copy, if it needs one, and yields the index.
Indexer = Callable[[BinaryIO, Path, BinaryIO], Iterator[bytes]]


@dataclass(frozen=True)
class Spool:
    """Holds nothing open, so it can be pickled and forked."""

    file: Path  # as the user wrote it
    source: Path
    stamp: tuple[int, int]
    cache: Path
    count: int

    @classmethod
    def of(cls, file: Path) -> "Spool":
        suffix, stamp = file.suffix.lower(), _stamp(file)
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "relax", "tables")
        with open_file(file) as stream:
            cache = root / f"{hashlib.file_digest(stream, 'sha256').hexdigest()}-{VERSION}{suffix}"
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "lock"):
                if not (cache / "index").exists():
                    stream.seek(0)
                    with (cache / "partial").open("wb") as index, (cache / "rows").open("wb") as copy:
                        index.writelines(INDEXERS[suffix](stream, file, copy))
                    _require_unchanged(file, stamp)
                    (cache / "partial").rename(cache / "index")
        return cls(file, file.absolute(), stamp, cache, (cache / "index").stat().st_size // ENTRY.itemsize)

    def entries(self, rows: np.ndarray) -> np.ndarray:
        return np.memmap(self.cache / "index", ENTRY, "r")[rows]

    def read(self, rows: np.ndarray) -> Iterator[tuple[str, dict[str, Any]]]:
        """The place and columns of each row."""
        entries, copy = self.entries(rows).tolist(), self.cache / "rows"
        if self.file.suffix.lower() == ".parquet":
            from relax_core.data.parquet import read_row

            with open_file(copy) as stream:
                blocks = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
            for number, start, length, item, _ in entries:
                place = place_of(self.file, number)
                try:
                    yield place, read_row(blocks[start : start + length], item)
                except (ValueError, KeyError, OverflowError) as error:
                    raise UserError(f"Cannot read {place}: {error}") from error
            return
        if in_place := not copy.stat().st_size:
            _require_unchanged(self.source, self.stamp)
        with open_file(self.source if in_place else copy) as stream:
            for number, start, length, _, _ in entries:
                stream.seek(start)
                place = place_of(self.file, number)
                yield place, parse_row(stream.read(length), place)


def _stamp(file: Path) -> tuple[int, int]:
    with open_file(file) as stream:
        status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _require_unchanged(file: Path, stamp: tuple[int, int]) -> None:
    if _stamp(file) != stamp:
        raise UserError(f"{file} changed while it was being read. Start again, and leave it as it is during the run.")


def _index_json(stream: BinaryIO, file: Path, copy: BinaryIO) -> Iterator[bytes]:
    if not has_object_per_line(stream):
        return _index_texts(json_values, stream, file, copy)
    return (pack_entry(number, start, length, 0, length) for number, start, length in line_spans(stream, file))


def _index_texts(
    split: Callable[[BinaryIO, Path], Iterator[tuple[int, str]]], stream: BinaryIO, file: Path, copy: BinaryIO
) -> Iterator[bytes]:
    start = 0
    for number, text in split(stream, file):
        length = copy.write(text.encode())
        yield pack_entry(number, start, length, 0, length)
        start += length


def _index_parquet(stream: BinaryIO, file: Path, copy: BinaryIO) -> Iterator[bytes]:
    from relax_core.data.parquet import blocks

    first = 1
    for block, sizes in blocks(stream):
        items = np.arange(len(sizes))
        fields = np.broadcast_arrays(first + items, copy.tell(), copy.write(block), items, sizes)
        yield np.column_stack(fields).astype("<i8").tobytes()
        first += len(sizes)


INDEXERS: dict[str, Indexer] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _index_json),
    ".parquet": _index_parquet,
    **dict.fromkeys((".csv", ".tsv"), partial(_index_texts, csv_rows)),
}
