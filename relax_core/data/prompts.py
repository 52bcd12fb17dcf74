"""Tokenises rows as prompts, and splits them into training and held-out sets."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from relax_core.config import Config
from relax_core.data.chat import is_templated, prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.data.messages import read_tools, with_system
from relax_core.data.record import Record
from relax_core.data.rows import Row, read_rows
from relax_core.data.turns import turn
from relax_core.errors import UserError
from relax_core.interfaces.bridge import MediaProcessor, ModelInfo
from relax_core.samples import Ids, Sample


@dataclass(frozen=True)
class Prompt:
    """Each of `parts` is one placeholder in `ids`, and is opened only when the prompt's turn comes."""

    row: Row
    ids: Ids
    parts: tuple[dict[str, Any], ...] = ()

    def expanded(self, media: MediaProcessor | None) -> Sample:
        """What the sampler and the trainer both read."""
        sample = Sample(self.ids, np.zeros(len(self.ids), bool))
        with _named(self.row):
            return media.expand(sample, self.parts) if media else sample


@dataclass(frozen=True)
class PromptRows:
    """The rows of a config, read before the model is looked at so that a bad file fails at once."""

    train: dict[str, list[Row]]
    weights: dict[str, float]
    held_out: list[Row]

    @classmethod
    def read(cls, config: Config, *, training: bool = True) -> "PromptRows":
        data, sources = config.data, config.sources(training=training)
        train = {name: read_rows(s.path, s.prompt_key, s.label_key, name) for name, s in sources.items()}
        weights = {name: source.weight for name, source in sources.items()}
        if config.eval.path:
            return cls(train, weights, read_rows(config.eval.path, data.prompt_key, data.label_key))
        return cls(train, weights, _hold_out(train, config.eval.holdout) if config.eval.holdout else [])

    def all(self) -> list[Row]:
        return [row for rows in (*self.train.values(), self.held_out) for row in rows]


def _hold_out(train: dict[str, list[Row]], count: int) -> list[Row]:
    """Move `count` prompts out of `train`, by hash: the choice ignores the seed, and no copy stays behind."""

    def digest(row: Row) -> bytes:
        return hashlib.sha256(json.dumps(row.prompt, sort_keys=True, default=str).encode()).digest()

    digests = {name: [digest(row) for row in rows] for name, rows in train.items()}
    chosen = set(sorted({key for keys in digests.values() for key in keys})[:count])
    held_out: dict[bytes, Row] = {}
    for name, rows in train.items():
        held_out |= {key: row for key, row in zip(digests[name], rows, strict=True) if key in chosen}
        train[name] = [row for key, row in zip(digests[name], rows, strict=True) if key not in chosen]
        if not train[name]:
            raise UserError(f"eval.holdout={count} leaves nothing to train on in {name or 'data.path'}.")
    return list(held_out.values())


class PromptEncoder:
    """Leaves out the prompts that are too long, and lists them in `overlong`."""

    def __init__(self, config: Config, model: ModelInfo) -> None:
        self._data, self._model = config.data, model
        self.overlong: list[Row] = []
        self.longest = 0
        self.found_media = False
        self.limit = config.data.max_prompt_tokens or float("inf")
        if model.context_length:
            self.limit = min(self.limit, model.context_length - config.rollout.max_tokens)
        if self.limit < 1:
            raise UserError(
                f"rollout.max_tokens={config.rollout.max_tokens} leaves no room for a prompt "
                f"in the model's context of {model.context_length} tokens."
            )

    def encode(self, rows: Sequence[Row]) -> list[Prompt]:
        prompts = []
        for row in rows:
            with _named(row):
                prompt = self._prompt(row)
                length = self._length(prompt)
            if length > self.limit:
                self.overlong.append(row)
            else:
                prompts.append(prompt)
                self.longest = max(self.longest, length)
                self.found_media |= bool(prompt.parts)
        if rows and not prompts:
            raise UserError(
                f"Every prompt from {rows[0].place} on is longer than {self.limit} tokens. "
                "Raise data.max_prompt_tokens, or lower rollout.max_tokens."
            )
        return prompts

    def _prompt(self, row: Row) -> Prompt:
        data, tokenizer = self._data, self._model.tokenizer
        messages = [turn("user", row.prompt)] if isinstance(row.prompt, str) else row.prompt
        messages, tools = with_system(messages, data.system_prompt), read_tools(Record(row.place, row.columns, Path()))
        form: Literal["strings", "chat"] = "strings" if isinstance(row.prompt, str) else "chat"
        conversation = Conversation(messages, tools, data.template_kwargs, form)
        if conversation.media and not self._model.media:
            raise UserError(f"it holds {conversation.media[0]['type']} input, but the model reads only text.")
        templated = is_templated(tokenizer, conversation, chat_template=data.chat_template)
        if not len(ids := prompt_ids(tokenizer, conversation, templated=templated)):
            raise UserError("the prompt gives no tokens.")
        return Prompt(row, ids, tuple(conversation.media))

    def _length(self, prompt: Prompt) -> int:
        media = self._model.media
        return media.length(prompt.ids, prompt.parts) if media and prompt.parts else len(prompt.ids)


@contextmanager
def _named(row: Row) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}") from error
