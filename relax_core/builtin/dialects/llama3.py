"""Llama 3: a header, a blank line and the text. `<|eot_id|>` ends a turn, and `<|eom_id|>` a built-in tool's call."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from relax_core.interfaces.dialect import ChatTemplate, LossMaskDialect, Rendering, Span, prints_reply, token_id

HEADER = "<|start_header_id|>assistant<|end_header_id|>\n\n"
END_OF_TURN, END_OF_MESSAGE = "<|eot_id|>", "<|eom_id|>"
REPLY = re.compile(f"(?s){re.escape(HEADER)}(.*?(?:{re.escape(END_OF_TURN)}|{re.escape(END_OF_MESSAGE)}))")


class Llama3(LossMaskDialect):
    priority = 10

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return prints_reply(tokenizer, HEADER, END_OF_TURN) and END_OF_TURN in tokenizer.get_added_vocab()

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        pause = tokenizer.get_added_vocab().get(END_OF_MESSAGE)
        return [token_id(tokenizer, END_OF_TURN), *([] if pause is None else [pause])]

    def delimiters(self, template: ChatTemplate) -> Sequence[str]:
        return HEADER.strip(), END_OF_TURN, END_OF_MESSAGE

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        return [[match.span(1)] for match in REPLY.finditer(chat.text)]
