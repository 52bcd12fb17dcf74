"""Checks on what models, agents and users' functions hand over. Each raises ValueError."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any


def strict_json(text: str | bytes) -> Any:
    try:
        return plain(json.loads(text))
    except RecursionError as error:
        raise ValueError("it nests too deeply") from error


def plain(value: Any) -> Any:
    """Refuses what could not be written again as UTF-8 JSON, such as NaN or half of a surrogate pair."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except TypeError as error:
        raise ValueError(str(error)) from error
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def read_reward(value: Any) -> tuple[float | None, dict[str, float]]:
    """A number, None, or an object with the number under "score" or "reward" and others to log."""
    details = {}
    if isinstance(value, Mapping):
        key = "score" if "score" in value else "reward"
        details = {str(name): float(item) for name, item in value.items() if name != key and is_number(item)}
        value = value.get(key, value)
    if value is not None and not (is_number(value) or isinstance(value, bool)):
        raise ValueError(f"a reward must be a finite number, or an object with a score, not {value!r:.80}")
    return None if value is None else float(value), details
