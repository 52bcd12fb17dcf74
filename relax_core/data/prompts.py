"""Tokenises rows as prompts, and splits them into training and held-out sets."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from relax_core.config import Config, DataConfig, SourceConfig
from relax_core.data.rows import Row, read_rows
from relax_core.errors import UserError, describe
from relax_core.interfaces.bridge import ModelInfo
from relax_core.samples import Ids

ENCODE_BATCH = 1024


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: Ids


@dataclass(frozen=True)
class PromptRows:
    """The rows of a config, read before the model is looked at so that a bad file fails at once."""

    train: dict[str, list[Row]]
    weights: dict[str, float]
    held_out: list[Row]

    @classmethod
    def read(cls, config: Config, *, training: bool = True) -> "PromptRows":
        data, prompt_key = config.data, config.data.prompt_key
        if data.path and data.mix:
            raise UserError("Set data.path or data.mix, not both.")
        if config.eval.path and config.eval.holdout:
            raise UserError("Set eval.path or eval.holdout, not both.")
        sources = {"": SourceConfig(data.path)} if data.path else data.mix
        if config.eval.path and not training:
            sources = {}
        elif not sources:
            raise UserError("data.path is required.")
        train = {
            name: read_rows(source.path, source.prompt_key or prompt_key, source.label_key or data.label_key, name)
            for name, source in sources.items()
        }
        weights = {name: source.weight for name, source in sources.items()}
        if config.eval.path:
            return cls(train, weights, read_rows(config.eval.path, prompt_key, data.label_key))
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
        self._data, self._tokenizer = config.data, model.tokenizer
        self.overlong: list[Row] = []
        self.longest = 0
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
        for row, ids in zip(rows, self._ids(rows), strict=True):
            if not ids:
                raise UserError(f"{row.place}: the prompt gives no tokens.")
            if len(ids) > self.limit:
                self.overlong.append(row)
            else:
                prompts.append(Prompt(row, np.array(ids, np.int32)))
                self.longest = max(self.longest, len(ids))
        if rows and not prompts:
            raise UserError(
                f"Every prompt from {rows[0].place} on is longer than {self.limit} tokens. "
                "Raise data.max_prompt_tokens, or lower rollout.max_tokens."
            )
        return prompts

    def _ids(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        tokenizer = self._tokenizer
        # Raw text gets the BOS that the tokenizer would add; a chat template writes its own.
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        for start in range(0, len(rows), ENCODE_BATCH):
            rendered = [_render(row, self._data, tokenizer) for row in rows[start : start + ENCODE_BATCH]]
            encoded = tokenizer([text for text, _ in rendered], add_special_tokens=False, verbose=False)["input_ids"]
            for (_, raw), ids in zip(rendered, encoded, strict=True):
                needs_bos = raw and adds_bos and ids[:1] != [tokenizer.bos_token_id]
                yield [tokenizer.bos_token_id, *ids] if needs_bos else ids


def _render(row: Row, data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> tuple[str, bool]:
    """The prompt's text, and whether it is raw rather than from the chat template."""
    raw = isinstance(row.prompt, str) and not (data.chat_template and tokenizer.chat_template)
    if not raw and not tokenizer.chat_template:
        raise UserError(f"{row.place} holds messages, but the model has no chat template.")
    try:
        text = "\n\n".join(filter(None, [data.system_prompt, str(row.prompt)])) if raw else _chat(row, data, tokenizer)
        text.encode()  # JSON can spell half of a surrogate pair, which tokenizers reject without a place.
    except Exception as error:
        raise UserError(f"{row.place} cannot be made into a prompt: {describe(error)}") from error
    return text, raw


def _chat(row: Row, data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if data.system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": data.system_prompt}, *messages]
    tools = row.columns.get("tools") or None
    continues = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages,
        tools=json.loads(tools) if isinstance(tools, str) else tools,
        tokenize=False,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        **data.template_kwargs,
    )
