"""What text formats share: a row is a span of the file, and is read in place."""

import codecs
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

from relax_core.data.files import DataFile
from relax_core.data.formats import Entry
from relax_core.errors import UserError

# Bounds the memory that an unclosed quote or bracket can take.
MAX_ROW_CHARACTERS = 64 * 2**20

Span = tuple[int, int, int]  # a row's number, first byte and length


class TextReader(ABC):
    def __init__(self, file: DataFile) -> None:
        self.file = file

    @abstractmethod
    def spans(self, stream: BinaryIO) -> Iterator[Span]: ...

    @abstractmethod
    def parse(self, row: bytes, number: int) -> dict[str, Any]: ...

    def scan(self) -> Iterator[bytes]:
        pack = struct.Struct(f"{len(Entry._fields)}q").pack
        with self.file.open() as stream:
            if stream.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                stream.seek(0)
            for number, start, length in self.spans(stream):
                yield pack(number, start, length, 0, length)

    def read(self, entries: Iterable[Entry]) -> Iterator[dict[str, Any]]:
        with self.file.open() as stream:
            for entry in entries:
                stream.seek(entry.start)
                yield self.parse(stream.read(entry.length), entry.number)

    def lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
            self.check_length(len(line), number)
            yield line

    def line_spans(self, text: TextIO, start: int) -> Iterator[Span]:
        for number, line in enumerate(self.lines(text), 1):
            if not line.isspace():
                yield number, start, len(line)
            start += len(line)

    def decoded(self, row: bytes, number: int) -> str:
        try:
            return row.decode("utf-8-sig")
        except UnicodeError as error:
            raise self.error(number, f"is not UTF-8 text ({error}). Save it as UTF-8.") from error

    def check_length(self, length: int, number: int) -> None:
        if length >= MAX_ROW_CHARACTERS:
            raise self.error(number, f"is over the limit of {MAX_ROW_CHARACTERS // 2**20} MiB, or is never closed.")

    def error(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.file.place(number)} {cause}")
