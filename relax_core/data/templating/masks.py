"""Turns a dialect's reply spans into samples. This is the part that all dialects share."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Conversation, Message
from relax_core.data.templating.probes import ANSWERING, ASKING, QUESTION, shared_start
from relax_core.data.templating.template import ChatTemplate, Rendering
from relax_core.data.templating.tokens import Span, tokenise
from relax_core.errors import UserError
from relax_core.samples import Sample

if TYPE_CHECKING:
    from relax_core.interfaces.dialect import LossMaskDialect

_EMPTY_THINK = re.compile(r"\s*<think>\s*</think>\s*")


def encode_chat(
    dialect: "LossMaskDialect", tokenizer: PreTrainedTokenizerBase, conversation: Conversation
) -> list[Sample]:
    """Render all of it, train the replies that are intact there, and render again up to the last one that is not."""
    template, messages = ChatTemplate.of(tokenizer, conversation.tools), conversation.messages
    delimiters = dialect.delimiters(template)
    waiting, end, samples = trained_replies(dialect, messages), len(messages), []
    while waiting:
        chat = template.render(replace(conversation, messages=messages[:end]), delimiters=delimiters)
        lost = chat.lost_reasoning if dialect.trains_reasoning else []
        # Until the next user message, later replies were written with the lost reasoning still in view.
        intact_from = min(_next_user(messages, lost[-1]), end - 1) if lost else 0
        if waiting[-1] == end - 1 and end - 1 in lost:
            raise UserError(
                f"The chat template leaves out the reasoning of message {end}, even as the last one. "
                "It may need enable_thinking."
            )
        split = bisect_left(waiting, intact_from)
        waiting, ready = waiting[:split], waiting[split:]
        if ready:
            replies, opening = _replies(dialect, chat), _opening(dialect, chat)
            spans = [span for index in ready for span in trim(dialect, chat.text, replies[index], opening)]
            samples.append(masked(*tokenise(tokenizer, chat.text), spans))
        end = waiting[-1] + 1 if waiting else 0
    return samples[::-1]


def trained_replies(dialect: "LossMaskDialect", messages: list[Message]) -> list[int]:
    for number, message in enumerate(messages, 1):
        if message.get("learn") and message["role"] != "assistant":
            raise UserError(f"Message {number} is marked for training, but it is a {message['role']} message.")
    replies = _reply_indices(messages)
    if dialect.last_turn_only and replies:
        asked = max((index for index in range(replies[-1]) if messages[index]["role"] == "user"), default=-1)
        replies = [index for index in replies if index > asked]
    return [index for index in replies if messages[index].get("learn") in (None, True)]


def trim(dialect: "LossMaskDialect", text: str, reply: list[Span], opening: str = "") -> list[Span]:
    """Without what it has of the `opening` that a sampler is given, or an empty think block that is to be ignored."""
    if not reply:
        return []
    (start, end), *rest = reply
    given = start + len(shared_start(opening, text[start : min(start + len(opening), end)])) if opening else start
    if dialect.ignore_empty_think:
        matches = [_EMPTY_THINK.match(text, position, end) for position in (start, given)]
        given = max([given, *(match.end() for match in matches if match)])
    return [(given, end), *rest]


def masked(ids: list[int], offsets: list[Span], spans: Iterable[Span]) -> Sample:
    """Train each token that overlaps a span."""
    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        if start < end:
            first, stop = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
            trained[max(first, 1) : stop] = True
    return Sample(np.array(ids, np.int32), trained)


def _reply_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _next_user(messages: list[Message], after: int) -> int:
    return next((index for index in range(after, len(messages)) if messages[index]["role"] == "user"), len(messages))


def _replies(dialect: "LossMaskDialect", chat: Rendering) -> dict[int, list[Span]]:
    found, indices = dialect.find_replies(chat), _reply_indices(chat.conversation.messages)
    if len(found) != len(indices):
        raise UserError(
            f"The row has {len(indices)} replies, but the dialect {type(dialect).__name__} finds {len(found)} in what "
            "the chat template prints. Mark them with {% generation %} in the template, or set dialect.name."
        )
    return dict(zip(indices, found, strict=True))


def _opening(dialect: "LossMaskDialect", chat: Rendering) -> str:
    """How much of a reply the generation prompt writes itself: `<think>`, say."""
    template, options = chat.template, chat.conversation.template_kwargs
    if (key := repr((dialect, options))) not in template.openings:
        prompt = template.render(Conversation([ASKING], template_kwargs=options), open_reply=True).text
        whole = template.render(Conversation([ASKING, ANSWERING], template_kwargs=options))
        start = min((start for start, _ in _replies(dialect, whole)[1]), default=len(whole.text))
        # Measured from the question, since what comes before it may depend on whether it has a reply.
        lead, given = whole.text[:start].rpartition(QUESTION)[2], prompt.rpartition(QUESTION)[2]
        template.openings[key] = given[len(lead) :] if given.startswith(lead) else ""
    return template.openings[key]
