"""A reader for each file format: it locates every row in one pass, then reads any of them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol


class Entry(NamedTuple):
    """A row is the `item`th of the block at `start`. Only Parquet's blocks hold more than one."""

    number: int  # as the user counts
    start: int
    length: int
    item: int
    size: int


class Reader(Protocol):
    def scan(self) -> Iterator[bytes]:
        """The entry of every row, as native 64-bit integers."""

    def read(self, entries: Iterable[Entry]) -> Iterator[dict[str, Any]]:
        """The columns of each row."""
