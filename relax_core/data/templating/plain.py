"""The dialect of text without a chat template. It is here because the core falls back on it, row by row."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Conversation
from relax_core.data.templating.fallbacks import with_reasoning_as_text
from relax_core.data.templating.masks import masked, trained_replies, trim
from relax_core.data.templating.template import Rendering
from relax_core.data.templating.tokens import Span, missing_bos, tokenise
from relax_core.errors import UserError
from relax_core.interfaces.dialect import LossMaskDialect
from relax_core.samples import Sample


def raw_texts(conversation: Conversation) -> list[str]:
    """Each message's text. A blank line sets a system message off from the prompt."""
    texts = []
    for message in conversation.messages:
        if conversation.tools or message.get("tool_calls") or not isinstance(message["content"], str):
            raise UserError("Tools and media need a chat template.")
        text = (with_reasoning_as_text(message) if message.get("reasoning_content") else message)["content"]
        texts.append(text + "\n\n" if message["role"] == "system" and text else text)
    return texts


class Plain(LossMaskDialect):
    priority = -20

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return not tokenizer.chat_template

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        raise UserError("The dialect plain cannot read a chat template. Set dialect.name to another, or leave it out.")

    def encode(self, tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> list[Sample]:
        if conversation.form == "chat":
            return super().encode(tokenizer, conversation)
        if not (replies := trained_replies(self, conversation.messages)):
            return []
        if not (eos := tokenizer.eos_token):
            raise UserError("The model's tokenizer has no EOS token to end a text with.")
        texts = [
            text.removesuffix(eos) + eos if message["role"] == "assistant" else text
            for message, text in zip(conversation.messages, raw_texts(conversation), strict=True)
        ]
        text, borders = "".join(texts), list(pairwise(accumulate(map(len, texts), initial=0)))
        ids, offsets = tokenise(tokenizer, text)
        bos = missing_bos(tokenizer, ids)
        spans = [span for index in replies for span in trim(self, text, [borders[index]])]
        return [masked(bos + ids, [(0, 0)] * len(bos) + offsets, spans)]
