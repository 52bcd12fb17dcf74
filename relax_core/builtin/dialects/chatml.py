"""ChatML: `<|im_start|>role`, a newline, the text, `<|im_end|>` and a newline."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from relax_core.interfaces.dialect import ChatTemplate, LossMaskDialect, Rendering, Span, prints_reply, token_id

OPENING, CLOSING = "<|im_start|>", "<|im_end|>"
HEADER = f"{OPENING}assistant\n"


class ChatMl(LossMaskDialect):
    priority = 20

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return prints_reply(tokenizer, HEADER, CLOSING) and CLOSING in tokenizer.get_added_vocab()

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        return [token_id(tokenizer, CLOSING)]

    def delimiters(self, template: ChatTemplate) -> Sequence[str]:
        return OPENING, CLOSING

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        # Some templates close the last reply with EOS instead.
        eos = re.escape(chat.template.tokenizer.eos_token or CLOSING)
        pattern = rf"(?s){re.escape(HEADER)}(.*?(?:{re.escape(CLOSING)}\n?|{eos}\Z))"
        return [[match.span(1)] for match in re.finditer(pattern, chat.text)]
