"""Reads CSV and TSV. Rows are numbered as a spreadsheet shows them; cells stay text, and an empty one is null."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from relax_core.data.files import DataFile
from relax_core.data.formats.text import MAX_ROW_CHARACTERS, Span, TextReader

SEPARATORS = ",;\t|"


class CsvReader(TextReader):
    def __init__(self, file: DataFile) -> None:
        super().__init__(file)
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        with file.open() as stream:
            lines = self.lines(io.TextIOWrapper(stream, "utf-8-sig"))
            first = re.sub('"[^"]*"', "", next((line for line in lines if line.strip()), ""))
        self._separator = "\t" if file.suffix == ".tsv" else max(SEPARATORS, key=first.count)
        self._padded = f"{self._separator} " in first
        self._header: list[str] = []

    def spans(self, stream: BinaryIO) -> Iterator[Span]:
        start = end = stream.tell()
        number = 0

        def measured_lines() -> Iterator[str]:
            nonlocal end
            for line in self.lines(io.TextIOWrapper(stream, "utf-8", newline="")):
                end += len(line.encode())
                yield line

        try:
            for number, cells in enumerate(self._split(measured_lines()), 1):
                if self._header and any(map(str.strip, cells)):
                    self._check_width(cells, number)
                    yield number, start, end - start
                elif any(map(str.strip, cells)) and cells[0] != "sep=":  # Excel's hint
                    self._set_header(cells, number)
                start = end
        except csv.Error as error:
            cause = f"is not valid CSV ({error}). Inside a quoted cell, write a quote twice."
            raise self.error(number + 1, cause) from error

    def parse(self, row: bytes, number: int) -> dict[str, Any]:
        [cells] = self._split(io.StringIO(row.decode(), newline=None))
        return {name: cell or None for name, cell in zip(self._header, cells, strict=False) if name}

    def _split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=self._padded, strict=True)

    def _set_header(self, cells: list[str], number: int) -> None:
        self._header = [cell.strip() for cell in cells]
        if repeated := [name for name in self._header if name and self._header.count(name) > 1]:
            raise self.error(number, f"is the header, and two columns are named {repeated[0]!r}.")

    def _check_width(self, cells: list[str], number: int) -> None:
        if len(cells) < len(self._header) or any(cells[len(self._header) :]):
            raise self.error(
                number,
                f"has {len(cells)} cells, but the header has {len(self._header)}: "
                f"{self._separator.join(self._header)!r:.200}. The first row must name the columns, "
                f"and a cell that holds {self._separator!r} needs double quotes.",
            )
