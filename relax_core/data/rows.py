"""A prompt with its label, checked."""

from dataclasses import dataclass, field
from typing import Any

from relax_core.data.attachments import attach_media
from relax_core.data.conversation import Message
from relax_core.data.record import Record
from relax_core.data.turns import CHAT_KEYS, find_prompt_key, read_prompt
from relax_core.errors import UserError

Messages = list[Message]

DEFAULT_LABEL_KEYS = ("label", "reward_model.ground_truth", "answer")
OTHER_TASKS = "For supervised training rather than RL, set task.name."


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
                f"Set data.label_key to one of its columns: {', '.join(self.columns)}. {OTHER_TASKS}"
            )
        return self.label


def read_rows(path: str, prompt_key: str | None, label_key: str | None, source: str = "") -> list[Row]:
    from relax_core.data.tables import open_table  # Reward workers import this file, and read no table.

    table = open_table(path)
    return [_row(record, prompt_key, label_key, source) for record in table.read(range(len(table)))]


def _row(record: Record, prompt_key: str | None, label_key: str | None, source: str) -> Row:
    try:
        key = prompt_key or find_prompt_key(record)
    except UserError as error:
        raise UserError(f"{error} {OTHER_TASKS}") from error
    messages, bare = read_prompt(record, key)
    messages = attach_media(messages, record)
    label = record.require(label_key, "data.label_key") if label_key else record.first(DEFAULT_LABEL_KEYS)
    if not prompt_key and key in CHAT_KEYS and len(messages) > 1 and messages[-1]["role"] == "assistant":
        # A whole conversation ends with the answer, which the model must not be given.
        answer = messages.pop()["content"]
        label = (answer or None) if label is None else label
    is_text = bare and len(messages) == 1 and isinstance(messages[0]["content"], str)
    others = {name: value for name, value in record.columns.items() if name not in (key, label_key, "metadata")}
    metadata = others | record.structure("metadata", dict, "an object")
    source = str(metadata.get("data_source") or source)
    return Row(messages[0]["content"] if is_text else messages, label, metadata, record.columns, source, record.place)
