"""Reads a prompt from each line of plain text."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from relax_core.data.formats.text import Span, TextReader


class LinesReader(TextReader):
    def spans(self, stream: BinaryIO) -> Iterator[Span]:
        start = stream.tell()
        return self.line_spans(io.TextIOWrapper(stream, "latin-1", newline=""), start)

    def parse(self, row: bytes, number: int) -> dict[str, Any]:
        return {"prompt": self.decoded(row, number).rstrip("\r\n")}
