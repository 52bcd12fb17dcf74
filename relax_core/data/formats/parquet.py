"""Copies Parquet into small uncompressed Arrow blocks, from which one row can be read without its neighbours."""

import mmap
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from relax_core.data.files import DataFile
from relax_core.data.formats import Entry
from relax_core.errors import UserError

BLOCK_ROWS = 256


class ParquetReader:
    def __init__(self, file: DataFile, blocks: BinaryIO) -> None:
        self._file, self._blocks = file, blocks

    def scan(self) -> Iterator[bytes]:
        first = 1
        for batch in self._batches():
            start, items = self._blocks.tell(), np.arange(len(batch))
            with pa.ipc.new_stream(self._blocks, batch.schema) as writer:
                writer.write_batch(batch)
            fields = first + items, start, self._blocks.tell() - start, items, _sizes(batch.to_struct_array())
            yield np.column_stack(np.broadcast_arrays(*fields)).astype(np.int64).tobytes()
            first += len(batch)
        self._blocks.flush()

    def read(self, entries: Iterable[Entry]) -> Iterator[dict[str, Any]]:
        blocks = memoryview(mmap.mmap(self._blocks.fileno(), 0, access=mmap.ACCESS_READ))
        for entry in entries:
            batch = pa.ipc.open_stream(blocks[entry.start : entry.start + entry.length]).read_next_batch()
            try:
                [row] = batch.slice(entry.item, 1).to_pylist(maps_as_pydicts="strict")
            except (ValueError, KeyError, OverflowError) as error:
                raise UserError(f"Cannot read {self._file.place(entry.number)}: {error}") from error
            yield {name: _without_nulls(cell) if isinstance(cell, list) else cell for name, cell in row.items()}

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with self._file.open() as stream:
            try:
                # Without these settings a whole row group is held, and a file may be one group.
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield from file.iter_batches(BLOCK_ROWS, use_threads=False)
            except pa.ArrowException as error:
                raise ValueError(error) from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message, tool and call the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _sizes(array: pa.Array) -> np.ndarray:
    if isinstance(array, pa.StructArray):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return np.diff(np.append(0, _sizes(array.values).cumsum())[array.offsets.to_numpy()])
    if isinstance(array, pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray):
        return pyarrow.compute.binary_length(array).fill_null(0).to_numpy()
    return np.ones(len(array), np.int64)
