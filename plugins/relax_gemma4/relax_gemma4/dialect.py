"""Gemma 4's chat format. Tool results lie inside the model's turn, which may hold several messages."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from relax_core import UserError, option
from relax_core.data.conversation import Conversation, Message
from relax_core.data.templating.fallbacks import as_parts
from relax_core.data.templating.probes import ASKING
from relax_core.data.templating.tokens import QUOTE, token_ids
from relax_core.interfaces.dialect import ChatTemplate, LossMaskDialect, Rendering, Span, prints_reply, token_id
from relax_core.samples import Sample

HEADER, CLOSING, HANDOVER = "<|turn>model\n", "<turn|>", "<|tool_response>"
DELIMITERS = ("<|turn>", CLOSING, HANDOVER, "<tool_response|>", "<|channel>", "<channel|>")
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"

_TEXT = f"(?:[^<]++|(?!{'|'.join(map(re.escape, DELIMITERS))})<)*+"
_OTHER_TURNS = re.compile(rf"(?:<\|turn>(?!model\n)\w+\n{_TEXT}<turn\|>\n)*")
# Under a template that has no form for reasoning, it is written between think tags.
_THOUGHT = re.compile(rf"(?s)<\|channel>thought\n{_TEXT}<channel\|>|<think>\n.*?\n</think>\n*")
_CALLS = re.compile(rf"(?=<\|tool_call>){_TEXT}")
_RESULTS = re.compile(rf"(?:<\|tool_response>response:{_TEXT}<tool_response\|>(?:<\|(?:image|audio|video)\|>)*)+")
_REST = re.compile(rf"{_TEXT}(?:<turn\|>\n|<\|tool_response>)")
_REASONING_IN_TEXT = re.compile(r"(?s)\s*(?:<think>(.*?)</think>|<\|channel>thought\n(.*?)<channel\|>)\s*")


@dataclass
class Gemma4Dialect(LossMaskDialect):
    train_reasoning: bool = option(False, "Train the thought channel too. Otherwise it is only context.")

    priority = 25

    @property
    def trains_reasoning(self) -> bool:
        return self.train_reasoning

    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return prints_reply(tokenizer, HEADER, CLOSING)

    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        return [token_id(tokenizer, CLOSING), token_id(tokenizer, HANDOVER)]

    def delimiters(self, template: ChatTemplate) -> Sequence[str]:
        return DELIMITERS

    def encode(self, tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> list[Sample]:
        conversation = replace(conversation, messages=[*map(_thought_apart, conversation.messages)])
        samples = super().encode(tokenizer, conversation)
        template, options = ChatTemplate.of(tokenizer, conversation.tools), conversation.template_kwargs
        if _prompts_with_empty_thought(template, json.dumps(options, default=str)):
            return [_with_empty_thought(tokenizer, sample) for sample in samples]
        return samples

    def find_replies(self, chat: Rendering) -> list[list[Span]]:
        messages = [message for message in chat.conversation.messages if message["role"] != "tool"]
        reader, replies = _Reader(chat.text), []
        reader.literal(chat.template.tokenizer.bos_token or "")
        for message, following in zip(messages, [*messages[1:], {}], strict=True):
            if message["role"] == "assistant":
                replies.append(self._reply(reader, message, is_followed=following.get("role") == "assistant"))
        reader.match(_OTHER_TURNS)
        reader.require(reader.at == len(chat.text))
        return replies

    def _reply(self, reader: "_Reader", message: Message, *, is_followed: bool) -> list[Span]:
        reader.open_turn()
        start = reader.at
        if reader.match(_THOUGHT) and not self.train_reasoning:
            start = reader.at
        spans, said = [], "".join(part.get("text", "").strip() for part in as_parts(message["content"] or ""))
        if message.get("tool_calls"):
            reader.require(reader.match(_CALLS))
            called = reader.at
            if reader.match(_RESULTS):
                # The token that opens the results is the model's: with it, it stops and waits for them.
                spans, start = [(start, called + len(HANDOVER))], reader.at
                if not said:
                    reader.close_turn()
                    return spans
            else:
                said = ""
        if is_followed and said and reader.literal(said):
            reader.close_turn()
        else:
            reader.require(reader.match(_REST))
        return [*spans, (start, reader.at)]


class _Reader:
    """Goes through a rendered conversation, and skips nothing that it does not know."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self._has_replied = text, 0, False

    def open_turn(self) -> None:
        """Some revisions of the template print no header between two of the model's messages."""
        has_others = self.match(_OTHER_TURNS)
        self.require(self.literal(HEADER) or (self._has_replied and not has_others))
        self._has_replied = True

    def close_turn(self) -> None:
        self.literal(f"{CLOSING}\n")

    def match(self, pattern: re.Pattern[str]) -> bool:
        start, found = self.at, pattern.match(self.text, self.at)
        self.at = found.end() if found else start
        return self.at > start

    def literal(self, expected: str) -> bool:
        """Whatever quotes the rendering put into it."""
        end = self.at + len(expected)
        while missing := len(expected) - (end - self.at - self.text.count(QUOTE, self.at, end)):
            end += missing
        if found := self.text[self.at : end].replace(QUOTE, "") == expected:
            self.at = end
        return found

    def require(self, is_known: bool) -> None:
        if not is_known:
            rest = self.text[self.at : self.at + 60].replace(QUOTE, "")
            raise UserError(f"The chat template prints framing that the dialect gemma4 does not know, at {rest!r}.")


def _thought_apart(message: Message) -> Message:
    """The template drops a thought channel that it finds in a reply's text, and would print think tags as text."""
    content = message["content"]
    if message["role"] != "assistant" or message.get("reasoning_content") or not isinstance(content, str):
        return message
    if not (found := _REASONING_IN_TEXT.match(content)):
        return message
    return message | {"content": content[found.end() :], "reasoning_content": (found[1] or found[2] or "").strip()}


@lru_cache(maxsize=64)
def _prompts_with_empty_thought(template: ChatTemplate, options: str) -> bool:
    """With thinking off, the larger models' templates give a sampler one, but print none before a finished reply."""
    prompt = template.render(Conversation([ASKING], template_kwargs=json.loads(options)), open_reply=True)
    return prompt.text.endswith(HEADER + EMPTY_THOUGHT)


def _with_empty_thought(tokenizer: PreTrainedTokenizerBase, sample: Sample) -> Sample:
    """As context in the model's last turn, unless that has a thought of its own."""
    header, thought = token_ids(tokenizer, HEADER), token_ids(tokenizer, EMPTY_THOUGHT)
    is_header = (np.lib.stride_tricks.sliding_window_view(sample.ids, len(header)) == header).all(1)
    at = np.flatnonzero(is_header)[-1] + len(header)
    if sample.ids[at] == thought[0]:
        return sample
    return Sample(np.insert(sample.ids, at, thought), np.insert(sample.trained, at, [False] * len(thought)))
