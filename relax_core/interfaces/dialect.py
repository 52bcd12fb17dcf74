"""Loss-mask dialects: which tokens of a rendered conversation are the model's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Conversation
from relax_core.data.templating.masks import encode_chat
from relax_core.data.templating.probes import ANSWER, ANSWERING, ASKING, QUESTION
from relax_core.data.templating.template import ChatTemplate, Rendering
from relax_core.data.templating.tokens import Span
from relax_core.errors import UserError
from relax_core.options import option
from relax_core.samples import Sample

__all__ = ["ChatTemplate", "LossMaskDialect", "Rendering", "Span", "prints_reply", "token_id"]


@dataclass
class LossMaskDialect(ABC):
    """Says where replies lie. It is pickled to the data workers, so it holds nothing but its options."""

    last_turn_only: bool = option(False, "Train only the replies to the last user message that has any.")
    ignore_empty_think: bool = option(False, "Do not train an empty <think></think> at the start of a reply.")

    # Of those that recognise a template, the highest is chosen. The built-in ones have 10 to 30, or are below 0.
    priority: ClassVar[int] = 0

    @abstractmethod
    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether the tokenizer's chat template renders this dialect. It may have none."""

    @abstractmethod
    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        """The tokens that close a reply. Sampling stops at them."""

    @abstractmethod
    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        """For each assistant message, the spans of `chat.text` that the model writes, through the closing marker.

        Raise UserError for framing that the dialect does not know.
        """

    def delimiters(self, template: ChatTemplate) -> Sequence[str]:
        """What `find_replies` looks for, if it is not made of the template's tokens. Messages cannot forge it."""
        return ()

    @property
    def trains_reasoning(self) -> bool:
        """If not, reasoning that the template drops is no reason to split a conversation or to refuse it."""
        return True

    def encode(self, tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> list[Sample]:
        """Samples that train each reply once; none if no reply is to be trained.

        There are several if the template drops earlier reasoning. Each then renders a start of the conversation.
        """
        return encode_chat(self, tokenizer, conversation)


def prints_reply(tokenizer: PreTrainedTokenizerBase, header: str, closing: str) -> bool:
    """Whether the chat template puts `header` before a reply, and `closing` right after it."""
    if not tokenizer.chat_template:
        return False
    text = ChatTemplate.of(tokenizer).probe([ASKING, ANSWERING, ASKING, ANSWERING])
    return header in text.partition(QUESTION)[2] and ANSWER + closing in text


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    if (found := tokenizer.get_added_vocab().get(token)) is None:
        raise UserError(f"dialect.name: the dialect needs the token {token}, which this model does not have.")
    return found
