"""Reads JSON lines, JSON arrays, and objects spread over lines as `jq` prints them."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from relax_core.data.formats.text import Span, TextReader
from relax_core.data.record import from_json
from relax_core.errors import UserError

CHUNK = 2**16
SPREAD_OVER_LINES = re.compile(rb"\s*(\[|\{[ \t]*[\r\n])")
NEXT_VALUE = re.compile(r"[^ \t\r\n,]")


class JsonReader(TextReader):
    def spans(self, stream: BinaryIO) -> Iterator[Span]:
        start = stream.tell()
        split = self._values if SPREAD_OVER_LINES.match(stream.read(CHUNK)) else self.line_spans
        stream.seek(start)
        # In Latin-1 a character is a byte, so lengths add up to offsets.
        return split(io.TextIOWrapper(stream, "latin-1", newline=""), start)

    def parse(self, row: bytes, number: int) -> dict[str, Any]:
        try:
            columns = from_json(self.decoded(row, number))
        except (ValueError, RecursionError) as error:
            raise self._invalid(number, error) from error
        if not isinstance(columns, dict):
            raise self.error(number, f"must be a JSON object, not a {type(columns).__name__}.")
        return columns

    def _values(self, text: TextIO, buffer_start: int) -> Iterator[Span]:
        """Each item of an array, or each value in a run of them."""
        decode = json.JSONDecoder().raw_decode
        buffer, at, number, in_array = "", 0, 1, False
        while True:
            if not (found := NEXT_VALUE.search(buffer, at)):
                buffer_start, buffer, at = buffer_start + len(buffer), text.read(CHUNK), 0
                if not buffer:
                    break
            elif found[0] == ("]" if in_array else "["):
                at, in_array = found.end(), not in_array
            else:
                begin = found.start()
                try:
                    at = decode(buffer, begin)[1]
                except (ValueError, RecursionError) as error:
                    # The value may only be cut off by the end of the buffer.
                    self.check_length(held := len(buffer) - begin, number)
                    if not (more := text.read(max(CHUNK, held))):
                        raise self._invalid(number, error) from error
                    buffer_start, buffer, at = buffer_start + begin, buffer[begin:] + more, 0
                else:
                    self.check_length(at - begin, number)
                    yield number, buffer_start + begin, at - begin
                    number += 1
        if in_array:
            raise self.error(number - 1, "is the last, but its array is not closed. Is the file cut off?")

    def _invalid(self, number: int, error: Exception) -> UserError:
        if not isinstance(error, json.JSONDecodeError):
            return self.error(number, "is nested too deeply, or holds a number that is too long.")
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        return self.error(number, f"is not valid JSON near {near!r} ({error.msg}).")
