"""Declares an option on a dataclass, with its help text and the values it may take."""

import copy
import dataclasses
import math
from collections.abc import Collection
from typing import Any

from relax_core.errors import UserError, suggest

PLAIN_LISTS = (list[str], list[int], list[float], list[str] | None)


def option(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Collection[str] | None = None,
) -> Any:
    metadata = {"help": help, "at_least": at_least, "above": above, "at_most": at_most, "choices": choices}
    if type(default).__hash__ is None:
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def check_options(value: Any, key: str = "") -> None:
    """Raise for the first option under `value` that is out of its range."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        for name, item in value.items():
            check_options(item, f"{prefix}{name}")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            # OmegaConf lets a list or a section pass as an item of any list.
            if field.type in PLAIN_LISTS and any(isinstance(each, list | dict) for each in item or ()):
                raise UserError(f"{prefix}{field.name} must be a list of plain values.")
            if item is not None:
                _check_range(item, prefix + field.name, dict(field.metadata))
                check_options(item, prefix + field.name)


def _check_range(value: Any, key: str, limits: dict[str, Any]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key} must be a finite number, not {value}.")
    if (low := limits.get("at_least")) is not None and value < low:
        raise UserError(f"{key} must be at least {low}, not {value}.")
    if (low := limits.get("above")) is not None and value <= low:
        raise UserError(f"{key} must be above {low}, not {value}.")
    if (high := limits.get("at_most")) is not None and value > high:
        raise UserError(f"{key} must be at most {high}, not {value}.")
    if (choices := limits.get("choices")) is not None and value not in choices:
        raise UserError(f"{key} cannot be {value!r}. {suggest(value, choices)}")
