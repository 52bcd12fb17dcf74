"""Splits JSON lines, JSON arrays and CSV into rows, in one pass and without holding the file."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from relax_core.errors import UserError

MAX_ROW_CHARACTERS = 64 * 2**20
CHUNK = 2**16
SEPARATORS = ",;\t"
BETWEEN_VALUES = re.compile(r"[\s,]*")


def place_of(file: Path, number: int) -> str:
    return f"{file}, row {number}"


def parse_row(text: bytes, place: str) -> dict[str, Any]:
    try:
        row = json.loads(text.decode("utf-8-sig"))
    except UnicodeError as error:
        raise UserError(f"{place} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise _invalid(place, error) from error
    if not isinstance(row, dict):
        raise UserError(f"{place} must be a JSON object, not a {type(row).__name__}.")
    return row


def has_object_per_line(stream: BinaryIO) -> bool:
    """False for an array, and for objects that are spread over lines as `jq` prints them."""
    head = stream.read(CHUNK).removeprefix(codecs.BOM_UTF8)
    stream.seek(0)
    return not re.match(rb"\s*(\[|\{[ \t]*[\r\n])", head)


def line_spans(stream: BinaryIO, file: Path) -> Iterator[tuple[int, int, int]]:
    """The number, first byte and length of each line that is not blank."""
    start = 0
    blank = " \t\r\n" + codecs.BOM_UTF8.decode("latin-1")
    # In Latin-1 a character is a byte, so lengths add up to offsets.
    for number, line in enumerate(_lines(io.TextIOWrapper(stream, "latin-1", newline=""), file), 1):
        if line.lstrip(blank):
            yield number, start, len(line)
        start += len(line)


def json_values(stream: BinaryIO, file: Path) -> Iterator[tuple[int, str]]:
    """The number and text of each item of an array, or of each value in a run of them."""
    text, decoder = io.TextIOWrapper(stream, "utf-8-sig"), json.JSONDecoder()
    buffer, at, number, in_array = "", 0, 1, False
    while True:
        at = BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        if at == len(buffer):
            buffer, at = text.read(CHUNK), 0
            if not buffer:
                break
        elif buffer[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            try:
                end = decoder.raw_decode(buffer, at)[1]
            except (ValueError, RecursionError) as error:
                # The value may only be cut off by the end of the buffer.
                held, place = len(buffer) - at, place_of(file, number)
                if held >= MAX_ROW_CHARACTERS:
                    raise UserError(f"{_too_long(place)} Or it is not valid JSON.") from error
                if not (more := text.read(min(max(CHUNK, held), MAX_ROW_CHARACTERS - held))):
                    raise _invalid(place, error) from error
                buffer, at = buffer[at:] + more, 0
            else:
                yield number, buffer[at:end]
                at, number = end, number + 1
    if in_array:
        raise UserError(f"{place_of(file, number - 1)} is the last, but its array is not closed. Is the file cut off?")


def csv_rows(stream: BinaryIO, file: Path) -> Iterator[tuple[int, str]]:
    """Each row as JSON, numbered as a spreadsheet shows it. Cells stay text, and an empty one is null."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, ahead = itertools.tee(_lines(io.TextIOWrapper(stream, "utf-8-sig"), file))
    first = next((line for line in ahead if line.strip()), "")
    del ahead  # It would keep every line that follows.
    separator = "\t" if file.suffix.lower() == ".tsv" else max(SEPARATORS, key=re.sub('"[^"]*"', "", first).count)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in first, strict=True)
    header: list[str] = []
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if not any(map(str.strip, cells)) or (not header and cells[0] == "sep="):  # Excel's hint
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{place_of(file, number)}: two columns are named {repeated[0]!r}.")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise UserError(
                    f"{place_of(file, number)} has {len(cells)} cells, but the header has {len(header)}: "
                    f"{separator.join(header)!r:.200}. The first row must name the columns, "
                    f"and a cell that holds {separator!r} needs double quotes."
                )
            else:
                row = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
                yield number, json.dumps(row)
    except csv.Error as error:
        raise UserError(
            f"{place_of(file, number + 1)} is not valid CSV ({error}). Inside a quoted cell, write a quote twice."
        ) from error


def _lines(text: TextIO, file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise UserError(_too_long(place_of(file, number)))
        yield line


def _too_long(place: str) -> str:
    return f"{place} is over the limit of {MAX_ROW_CHARACTERS // 2**20} MiB."


def _invalid(place: str, error: Exception) -> UserError:
    return UserError(f"{place} is not valid JSON ({getattr(error, 'msg', 'nested too deeply, or a number too long')}).")
