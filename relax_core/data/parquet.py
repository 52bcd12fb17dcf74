"""Rewrites Parquet as small uncompressed Arrow blocks, from which one row can be read without its neighbours."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

BLOCK_ROWS = 256


def blocks(stream: BinaryIO) -> Iterator[tuple[pa.Buffer, np.ndarray]]:
    """Each block, with the sizes of its rows."""
    try:
        # Without these settings a whole row group is held, and a file may be one group.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        for batch in file.iter_batches(BLOCK_ROWS, use_threads=False):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield sink.getvalue(), _sizes(batch.to_struct_array())
    except pa.ArrowException as error:
        raise ValueError(error) from error


def read_row(block: memoryview, item: int) -> dict[str, Any]:
    [row] = pa.ipc.open_stream(block).read_next_batch().slice(item, 1).to_pylist(maps_as_pydicts="strict")
    return {name: _without_nulls(cell) if isinstance(cell, list) else cell for name, cell in row.items()}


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
