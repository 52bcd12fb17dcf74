"""One row of a file, and the ways to look into it."""

import json
import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from relax_core.errors import UserError

MOST_DEPTH = 100


class Record(NamedTuple):
    place: str  # file and row, for messages
    columns: dict[str, Any]
    folder: Path | str  # where relative media paths start, which may be on S3

    def get(self, key: str) -> Any:
        """A column's value, or None. Dots reach into objects."""
        return _lookup(self.columns, key)

    def has(self, key: str) -> bool:
        """Whether the column is there, even if it is empty."""
        return any(name in self.columns for name in _spellings(key))

    def filled(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that hold more than blanks."""
        return [key for key in keys if not is_blank(self.get(key))]

    def first(self, keys: Iterable[str]) -> Any:
        return next((self.get(key) for key in self.filled(keys)), None)

    def require(self, key: str, setting: str) -> Any:
        if (value := self.get(key)) is not None:
            return value
        if self.has(key):
            raise self.error(f"the column {key!r} ({setting}) is empty, null or NaN.")
        raise self.error(f"there is no column {key!r} ({setting}). {self.listing()}")

    def structure(self, key: str, kind: type, shape: str) -> Any:
        """A column that holds a list or an object, perhaps as JSON text. An empty one gives an empty `kind`."""
        value = self.get(key)
        if not isinstance(value := kind() if is_blank(value) else decoded(value), kind):
            raise self.error(f"{key} must be {shape}, or JSON text that holds one, not {value!r:.80}.")
        return value

    def listing(self) -> str:
        names = [name if self.filled([name]) else f"{name} (empty)" for name in self.columns]
        return f"Its columns: {', '.join(names) or 'none'}."

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.place}: {cause}")


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None


def from_json(text: str) -> Any:
    """Raises RecursionError past `MOST_DEPTH`. The parser itself takes more than later steps can."""
    parsed = json.loads(text)
    if text.count("[") + text.count("{") > MOST_DEPTH:
        level: list[Any] = [[parsed]]
        for _ in range(MOST_DEPTH + 1):
            items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
            level = [item for item in items if isinstance(item, list | dict)]
        if level:
            raise RecursionError
    return parsed


def decoded(value: Any) -> Any:
    """The list or object that `value` spells in JSON, else `value` itself."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return from_json(value)
    except (ValueError, RecursionError):
        return value


def _spellings(key: str) -> tuple[str, ...]:
    return key, key.capitalize(), key.upper()  # as spreadsheets head their columns


def _lookup(columns: Any, key: str) -> Any:
    if not isinstance(columns, dict):
        return None
    for name in _spellings(key):
        if name in columns:
            value = columns[name]
            return None if isinstance(value, float) and math.isnan(value) else value  # pandas' empty cell
    outer, _, inner = key.partition(".")
    return _lookup(decoded(columns.get(outer)), inner) if inner else None
