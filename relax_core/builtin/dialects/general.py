"""For a template that no other dialect knows. It learns the framing by probing, and checks it on every row."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from relax_core import UserError
from relax_core.builtin.dialects.framing import closing_ids, closing_of, headers_of
from relax_core.data.conversation import Message
from relax_core.data.templating.fallbacks import as_parts, function_of
from relax_core.data.templating.tokens import QUOTE
from relax_core.interfaces.dialect import ChatTemplate, LossMaskDialect, Rendering, Span


class General(LossMaskDialect):
    priority = -10

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        # Doubts wait for `find_replies`, which can give the reason, and which RL never calls.
        return bool(tokenizer.chat_template)

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        return closing_ids(tokenizer)

    def delimiters(self, template: ChatTemplate) -> Sequence[str]:
        return [header.strip() for header in headers_of(template)]

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        if not (closing := closing_of(chat.template)):
            raise _unsure("no one token ends every reply")
        if not (headers := headers_of(chat.template)):
            raise _unsure("its generation prompt does not show where a reply starts")
        header, end = "|".join(map(re.escape, headers)), closing.text[closing.text.index(closing.token) :]
        # A reply holds no header, though its own end may be how the next header begins.
        pattern = f"(?s)(?:{header})(?=((?:(?!{header}).)*?{re.escape(end)}))"
        spans: list[Span] = []
        for match in re.finditer(pattern, chat.text):
            if not spans or match.end() > spans[-1][1]:
                spans.append(match.span(1))
        replies = [message for message in chat.conversation.messages if message["role"] == "assistant"]
        if len(spans) != len(replies) or not all(
            _holds(chat.text[start:stop], reply) for (start, stop), reply in zip(spans, replies, strict=True)
        ):
            raise _unsure("it frames this row's replies unlike a simple one")
        return [[span] for span in spans]


def _holds(text: str, reply: Message) -> bool:
    said = [part.get("text", "").rpartition("</think>")[2].strip() for part in as_parts(reply["content"])]
    called = [function_of(call)["name"] for call in reply.get("tool_calls") or ()]
    text = text.replace(QUOTE, "")
    return all(piece in text for piece in said + called)


def _unsure(reason: str) -> UserError:
    return UserError(
        f"Cannot tell for sure what to train under this chat template: {reason}. Put {{% generation %}} and "
        "{% endgeneration %} around its replies, or write a dialect with `relax new-plugin dialect NAME`."
    )
