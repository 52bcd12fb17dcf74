"""Templates that say themselves what the model writes, with {% generation %} and {% endgeneration %}."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from relax_core.builtin.dialects.framing import closing_ids, closing_of
from relax_core.interfaces.dialect import ChatTemplate, LossMaskDialect, Rendering, Span


class GenerationMarkers(LossMaskDialect):
    priority = 30

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return bool(tokenizer.chat_template) and ChatTemplate.of(tokenizer).marks_generation

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        return closing_ids(tokenizer)

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        closing = closing_of(chat.template)
        replies = []
        for start, end in chat.generated:
            # Some templates mark the text alone, and a model trained so would never stop.
            if closing and chat.text.startswith(closing.text, end):
                end += len(closing.text)
            replies.append([(start, end)])
        return replies
