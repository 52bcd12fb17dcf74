"""Reads a data file as records, each with its place in the file."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from relax_core.errors import UserError

MAX_LINE_CHARACTERS = 64 * 2**20
FROM_ARRAY = "Each line must hold one object, as `jq -c '.[]'` writes them."

Records = Iterator[tuple[str, dict[str, Any]]]


def read_records(path: str) -> Records:
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"There is no data file {path}.")
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: a data file's name must end in {' or '.join(READERS)}.")
    try:
        yield from reader(file)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _read_jsonl(file: Path) -> Records:
    with file.open(encoding="utf-8-sig") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            place = f"{file}, row {number}"
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(f"{place} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.lstrip().startswith("["):
                    raise UserError(f"{place} starts a JSON array. {FROM_ARRAY}") from error
                reason = getattr(error, "msg", "nested too deeply, or a number too long")
                raise UserError(f"{place} is not valid JSON ({reason}). Each line must hold one object.") from error
            if isinstance(record, list):
                raise UserError(f"{place} is a JSON array. {FROM_ARRAY}")
            if not isinstance(record, dict):
                raise UserError(f"{place} must be a JSON object, not a {type(record).__name__}.")
            yield place, record


def _read_parquet(file: Path) -> Records:
    import pyarrow.parquet

    batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
    for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
        yield f"{file}, row {number}", record


READERS: dict[str, Callable[[Path], Records]] = {".jsonl": _read_jsonl, ".parquet": _read_parquet}
