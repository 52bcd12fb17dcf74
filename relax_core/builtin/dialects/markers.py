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
        blocks = [_through(closing.text, chat.text, block) for block in chat.generated] if closing else chat.generated
        if len(blocks) != sum(message["role"] == "assistant" for message in chat.conversation.messages):
            blocks = _joined(blocks)
        return [[block] for block in blocks]


def _through(closing: str, text: str, block: Span) -> Span:
    """Some templates mark the text alone, and a model trained so would never stop. Others leave out a newline."""
    start, end = block
    for inside in (0, len(closing) - 1):
        if text.startswith(closing, end - inside):
            return start, end - inside + len(closing)
    return block


def _joined(blocks: list[Span]) -> list[Span]:
    """For the templates that mark a reply in several pieces, some of them empty."""
    joined: list[Span] = []
    for start, end in blocks:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif start < end:
            joined.append((start, end))
    return joined
