"""ChatML: `<|im_start|>role`, a newline, the text, `<|im_end|>` and a newline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from relax_core import UserError
from relax_core.interfaces.dialect import LossMaskDialect
from relax_core.samples import Sample

OPENING, CLOSING = "<|im_start|>", "<|im_end|>"
REPLY_HEADER = f"{OPENING}assistant\n"


class ChatMl(LossMaskDialect):
    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        if not tokenizer.chat_template or CLOSING not in tokenizer.get_added_vocab():
            return False
        messages = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except (TemplateError, TypeError):
            return False
        return REPLY_HEADER in text and f"answer{CLOSING}" in text

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        if CLOSING not in tokenizer.get_added_vocab():
            raise UserError(f"dialect.name: chatml needs the token {CLOSING}, which this model does not have.")
        return [tokenizer.convert_tokens_to_ids(CLOSING)]

    def encode(self, tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, Any]]) -> Sample:
        if any(marker in str(message) for message in messages for marker in (OPENING, CLOSING)):
            raise UserError(f"A message contains {OPENING} or {CLOSING}, which would be read as a turn's border.")
        text = tokenizer.apply_chat_template(list(messages), tokenize=False)
        in_reply = np.zeros(len(text), bool)
        start = text.find(REPLY_HEADER)
        while start >= 0:
            end = text.index(CLOSING, start) + len(CLOSING)
            in_reply[start + len(REPLY_HEADER) : end + text.startswith("\n", end)] = True
            start = text.find(REPLY_HEADER, end)
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        trained = np.array([in_reply[first:last].any() for first, last in encoded["offset_mapping"]])
        return Sample(np.array(encoded["input_ids"], np.int32), trained)
