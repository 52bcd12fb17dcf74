"""Reads the prompt and the replies of a row, whichever columns hold them."""

from collections.abc import Sequence
from typing import Any

from relax_core.data.conversation import Message
from relax_core.data.messages import messages_in, read_messages, with_system
from relax_core.data.record import Record, is_blank

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *CHAT_KEYS, "instruction", "question", "problem", "query", "input")


def prompt_keys(record: Record, known: Sequence[str] = PROMPT_KEYS) -> list[str]:
    """The columns that may be the prompt. One that is named `prompt` has no rival, and Alpaca's `input` is none."""
    keys = [key for key in record.filled(known) if key != "input" or not record.has("instruction")]
    return ["prompt"] if "prompt" in keys else keys


def find_prompt_key(record: Record, known: Sequence[str] = PROMPT_KEYS) -> str:
    keys = prompt_keys(record, known)
    if len(keys) > 1:
        raise record.error(f"the prompt could be {' or '.join(keys)}. Choose with data.prompt_key.")
    if not keys:
        raise record.error(f"found no prompt. Set data.prompt_key. {record.listing()}")
    return keys[0]


def read_prompt(record: Record, key: str) -> tuple[list[Message], bool]:
    """The messages of a column, after the row's `system` and `history`, and whether the column was a bare string."""
    value = record.require(key, "data.prompt_key")
    system = next((text_of(record, name) for name in record.filled(["system", "system_prompt"])), None)
    listed = record.structure(key, list, "a list of messages") if key.lower() in CHAT_KEYS else messages_in(record, key)
    if is_blank(value) or listed == []:
        raise record.error("the prompt is empty.")
    if listed:
        return with_system(read_messages(listed, record.place), system), False
    if not isinstance(value, str):
        raise record.error(f"the prompt must be text or a list of messages, not a {type(value).__name__}.")
    if key.lower() != "instruction":
        return with_system([turn("user", value)], system), True
    value = "\n".join([value, *(text_of(record, name) for name in record.filled(["input", "context"]))])
    history = _history(record)
    return with_system([*history, turn("user", value)], system), not history


def text_of(record: Record, key: str) -> str:
    value = record.get(key)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise record.error(f"{key} must be text, not {value!r:.80}.")
    return str(value)


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _history(record: Record) -> list[Message]:
    pairs = record.structure("history", list, "a list of [prompt, reply] pairs")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise record.error("history must be a list of [prompt, reply] pairs.")
    turns = [turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]
    return read_messages(turns, f"{record.place}, history")
