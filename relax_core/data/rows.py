"""A prompt with its label, checked."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from relax_core.data.files import read_records
from relax_core.errors import UserError, suggest

Messages = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
DEFAULT_LABEL_KEYS = ("label", "reward_model.ground_truth")


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)  # the `metadata` column, over the other columns
    columns: dict[str, Any] = field(default_factory=dict)  # as in the file
    source: str = ""  # the `data_source` column, else the file's name in `data.mix`
    place: str = ""  # file and row, for messages

    def require_label(self) -> Any:
        if self.label is None:
            raise UserError(
                f"{self.place} has no label, which the reward needs. "
                f"Set data.label_key to one of its columns: {', '.join(self.columns)}."
            )
        return self.label


def read_rows(path: str, prompt_key: str, label_key: str | None, source: str = "") -> list[Row]:
    rows = list(_rows(path, prompt_key, label_key, source))
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def _rows(path: str, prompt_key: str, label_key: str | None, source: str) -> Iterator[Row]:
    for place, record in read_records(path):
        prompt = _checked_prompt(_required(record, prompt_key, "data.prompt_key", place), place)
        if label_key:
            label = _required(record, label_key, "data.label_key", place)
        else:
            label = next((found for key in DEFAULT_LABEL_KEYS if (found := _lookup(record, key)) is not None), None)
        others = {key: value for key, value in record.items() if key not in (prompt_key, label_key, "metadata")}
        metadata = others | _metadata(record.get("metadata"), place)
        yield Row(prompt, label, metadata, record, str(metadata.get("data_source") or source), place)


def _lookup(record: Any, key: str) -> Any:
    if not isinstance(record, dict):
        return None
    outer, _, inner = key.partition(".")
    value = record[key] if key in record else _lookup(record.get(outer), inner)
    return None if isinstance(value, float) and math.isnan(value) else value  # pandas writes NaN for an empty cell.


def _required(record: dict[str, Any], key: str, setting: str, place: str) -> Any:
    if (value := _lookup(record, key)) is not None:
        return value
    if key in record:
        raise UserError(f"{place}: the column {key!r} ({setting}) is null or NaN.")
    raise UserError(f"{place} has no column {key!r} ({setting}). Its columns: {', '.join(record)}.")


def _metadata(value: Any, place: str) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value or "{}")
        except (ValueError, RecursionError) as error:
            raise UserError(f"{place}: metadata must be an object, or JSON text that holds one.") from error
    if not isinstance(value, dict | None):
        raise UserError(f"{place}: metadata must be an object, not a {type(value).__name__}.")
    return value or {}


def _checked_prompt(prompt: Any, place: str) -> str | Messages:
    if not isinstance(prompt, str | list):
        raise UserError(f"{place}: the prompt must be text or a list of messages, not a {type(prompt).__name__}.")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise UserError(f"{place}: the prompt is empty.")
    if isinstance(prompt, str):
        return prompt
    return [_checked_message(message, f"{place}, message {number}") for number, message in enumerate(prompt, 1)]


def _checked_message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise UserError(f"{place} must be an object with a role and content, not {message!r:.80}.")
    if message["role"] not in ROLES:
        raise UserError(f"{place}: the role cannot be {message['role']!r:.80}. {suggest(str(message['role']), ROLES)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UserError(f"{place}: the content must be text.")
    # Parquet gives every message the keys of all, as nulls, and templates test for the key.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
