"""A tokenizer's chat template: what it can print, found by probing, and how a conversation is fitted to it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import Any

from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import MEDIA_KINDS, Conversation, Message
from relax_core.data.templating import fallbacks, marks, probes
from relax_core.data.templating.probes import ANSWER, ANSWERING, ASKING, CALLING, QUESTION, THOUGHT, Outline, say
from relax_core.data.templating.tokens import QUOTE, Quoter, Span
from relax_core.errors import UserError, describe

_WRITTEN_BY_THE_MODEL = re.compile("think|tool_call|channel", re.IGNORECASE)


@dataclass(frozen=True)
class Rendering:
    """A conversation as its template prints it. In `text`, no delimiter that a message quotes can be found."""

    template: "ChatTemplate"
    conversation: Conversation
    text: str
    generated: list[Span]  # The template's {% generation %} blocks.
    lost_reasoning: list[int]  # The messages that have reasoning which the template left out.

    def between(self, header: str, closing: str) -> list[list[Span]]:
        """For replies that each run from after `header` through `closing`."""
        pattern = f"(?s){re.escape(header)}(.*?{re.escape(closing)})"
        return [[match.span(1)] for match in re.finditer(pattern, self.text)]


class ChatTemplate:
    @staticmethod
    def of(tokenizer: PreTrainedTokenizerBase, tools: list[dict[str, Any]] | None = None) -> "ChatTemplate":
        if not tokenizer.chat_template:
            raise UserError(
                "The row holds messages, but the model has no chat template. "
                "Use its instruct version, or put a chat_template.jinja into a copy of its folder."
            )
        try:
            return _template(tokenizer, tokenizer.get_chat_template(None, tools))
        except ValueError as error:
            raise UserError(f"The model has several chat templates and no default. {error}") from error

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str) -> None:
        self.tokenizer = tokenizer
        self._source = marks.mark_generation(source)
        self.marks_generation = self._source != source
        self.openings: dict[str, str] = {}  # What the generation prompt writes of a reply, for each dialect.
        self._check_outlines = lru_cache(maxsize=4096)(self._check_outlines)  # type: ignore[method-assign]
        self._check_media = cache(self._check_media)  # type: ignore[method-assign]
        self._quoters = cache(self._quoters)  # type: ignore[method-assign]

        self._needs_parts = False
        if not self._prints(QUESTION, [ASKING]):
            self._needs_parts = self._prints(QUESTION, [say("user", fallbacks.as_parts(QUESTION))])

    def render(
        self,
        conversation: Conversation,
        *,
        open_reply: bool = False,
        delimiters: Sequence[str] = (),
        raw_results: bool = False,
    ) -> Rendering:
        """`delimiters` are quoted in the messages besides the template's own tokens.

        With `raw_results`, tools' results also quote the tags that a dataset may mean, such as </tool_response>.
        """
        if not conversation.messages:
            raise UserError("The conversation has no messages.")
        options = conversation.template_kwargs
        outlines = tuple(map(Outline.of, conversation.messages))
        self._check_outlines(outlines, bool(conversation.tools), open_reply, json.dumps(options, default=str))
        quote_prompt, quote_reply = self._quoters(tuple(delimiters))
        messages, reasoners = [], set()
        for index, given in enumerate(conversation.messages):
            message = self._plain_data(given)
            if message["role"] == "assistant":
                message = quote_reply(message) | {"role": "assistant"}  # A role may be a token of its own.
                if marks.trace_reasoning(message, index):
                    reasoners.add(index)
            else:
                quote = self._quote_result if raw_results and message["role"] == "tool" else quote_prompt
                message = quote(message) | {"role": message["role"]}
            messages.append(message)
        tools = quote_prompt(conversation.tools)
        marked = self._apply(*self._fit(messages, tools), open_reply, options)
        if "\\ufdd0" in marked and QUOTE in json.dumps([messages, tools], ensure_ascii=False, default=str):
            marked = marked.replace("\\ufdd0", QUOTE)  # The template printed a quoted value with escapes.
        text, generated, printed = marks.read_marks(marked)
        return Rendering(self, conversation, text, generated, sorted(reasoners - printed))

    def probe(self, messages: list[Message], *, open_reply: bool = False) -> str:
        """The text of made-up messages, or nothing if the template refuses them."""
        try:
            return self.render(Conversation(messages), open_reply=open_reply).text
        except UserError:
            return ""

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {text: token for text, token in self.tokenizer.get_added_vocab().items() if len(text.strip()) > 1}

    @cached_property
    def _quote_result(self) -> Quoter:
        return self._quoters(tuple(token for token in self.added_tokens if token in self._source))[0]

    def _plain_data(self, message: Message) -> Message:
        """Without what the template has no use for: `learn`, and the media's sources."""
        message = {key: value for key, value in message.items() if key != "learn" and value is not None}
        if isinstance(content := message["content"], list):
            kinds = [part["type"] for part in content]
            message["content"] = [
                {"type": kind, kind: kind} if kind in MEDIA_KINDS else part
                for kind, part in zip(kinds, content, strict=True)
            ]
            if set(kinds) <= {"text"}:
                message["content"] = "".join(part["text"] for part in content)
            for kind in set(kinds) - {"text"}:
                self._check_media(message["role"], kind)
        return message

    def _fit(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """Rewrite as text what the template has no form for."""
        fitted = []
        for message in messages:
            if reasoning := message.get("reasoning_content"):
                key = self._reasoning_key
                message = message | {key: reasoning} if key else fallbacks.with_reasoning_as_text(message)
            fitted.append(self._fit_calls(message) if message.get("tool_calls") else message)
        last = fitted[-1]["content"]
        if isinstance(last, str) and "</think>" in last and self._strips_all_reasoning:
            fitted[-1] = fitted[-1] | {"content": marks.hide_think_tags(last)}
        if any(message["role"] == "tool" for message in fitted) and not self._prints_results:
            fitted = fallbacks.with_results_as_user_turns(fitted)
        if tools and not self._prints_tools:
            return fallbacks.with_tools_as_text(fitted, tools, has_system=self._prints_system), None
        return fitted, tools or None

    def _apply(self, messages: list[Message], tools: Any, open_reply: bool, options: dict[str, Any]) -> str:
        if self._needs_parts:
            messages = [message | {"content": fallbacks.as_parts(message["content"])} for message in messages]
        continues = open_reply and messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=open_reply and not continues,
                continue_final_message=continues,
                **options,
            )
        except Exception as error:
            raise UserError(f"The chat template refuses the conversation. {describe(error)}") from error

    def _try(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        try:
            text = self._apply(messages, tools, messages[-1]["role"] != "assistant", options)
        except UserError:
            return ""
        return "" if "'type': 'text'" in text else text  # A list of parts, printed as Python would.

    def _prints(self, word: str, messages: list[Message], tools: Any = None, **options: Any) -> bool:
        return word in self._try(messages, tools, **options)

    @cached_property
    def _prints_system(self) -> bool:
        return self._prints(probes.SYSTEM, [say("system", probes.SYSTEM), ASKING, ANSWERING])

    @cached_property
    def _prints_tools(self) -> bool:
        return self._prints(probes.TOOL, [ASKING], [probes.tool()])

    @cached_property
    def _fit_calls(self) -> Callable[[Message], Message]:
        forms: list[Callable[[Message], Message]] = [dict, fallbacks.with_arguments_as_text]
        printed = (form for form in forms if self._prints(probes.CALL, [ASKING, form(CALLING)], [probes.tool()]))
        return next(printed, fallbacks.with_calls_as_text)

    @cached_property
    def _prints_results(self) -> bool:
        return self._prints(probes.RESULT, [ASKING, self._fit_calls(CALLING), probes.RETURNING], [probes.tool()])

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The field of a message that the template reads reasoning from."""
        for key, reply in product(("reasoning_content", "reasoning", "thinking"), (ANSWERING, CALLING)):
            if self._prints(THOUGHT, [ASKING, reply | {key: THOUGHT}], enable_thinking=True):
                return key
        return None

    @cached_property
    def _strips_all_reasoning(self) -> bool:
        """Some templates are written for sampling alone, and cut even the last reply at </think>."""
        reply = say("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")
        return not self._reasoning_key and not self._prints(THOUGHT, [ASKING, reply])

    def _check_outlines(self, outlines: tuple[Outline, ...], has_tools: bool, open_reply: bool, options: str) -> None:
        messages, meanings = probes.stand_in(outlines)
        meanings |= {probes.TOOL: "the tools"} if has_tools else {}
        text = self._apply(*self._fit(messages, [probes.tool()] * has_tools), open_reply, json.loads(options))
        printed = {"", *re.findall("Probe[0-9A-Za-z]+?word", text)}
        if lost := [meaning for word, meaning in meanings.items() if word not in printed]:
            raise UserError(f"The chat template leaves out {lost[0]}. Change the row or the template.")

    def _check_media(self, role: str, kind: str) -> None:
        before = {"assistant": [ASKING], "tool": [ASKING, CALLING]}.get(role, [])
        after = [ASKING] if role == "system" else []
        message, text = probes.RETURNING if role == "tool" else {}, fallbacks.as_parts(ANSWER)
        with_it, without = (
            self._try(*self._fit([*before, message | say(role, parts), *after], None))
            for parts in ([*text, {"type": kind, kind: kind}], text)
        )
        if len(with_it) <= len(without):
            raise UserError(f"The chat template has no place for {kind} parts in a {role} message.")

    def _quoters(self, delimiters: tuple[str, ...]) -> tuple[Quoter, Quoter]:
        """For prompts and for replies. A reply may use the special tokens that frame nothing, such as a box's."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        framed = self._try([ASKING, ANSWERING, ASKING]) + str(self.tokenizer.special_tokens_map.values())
        framing = {
            token
            for token in self.added_tokens
            if (token in framed or (token in special and token in self._source))
            and not _WRITTEN_BY_THE_MODEL.search(token)
        }.union(delimiters)
        return Quoter(framing | (special & self.added_tokens.keys())), Quoter(framing)


_template = lru_cache(maxsize=16)(ChatTemplate)
