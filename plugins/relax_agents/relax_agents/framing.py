"""Turns messages into the tokens between two replies, and a reply's tokens into a message."""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from relax_agents.parsers import Parsed, ToolParser
from relax_core import UserError
from relax_core.data.conversation import Conversation, Message
from relax_core.data.templating import probes
from relax_core.data.templating.template import ChatTemplate
from relax_core.data.templating.tokens import token_ids
from relax_core.interfaces.engine import Completion
from relax_core.job import Job
from relax_core.samples import Ids, Sample

# Stands for a reply whose tokens are known. No message can hold it by chance or by design.
MARK = f"Mark{secrets.token_hex(8)}"


class Framing:
    def __init__(self, job: Job, parser: str | None) -> None:
        self._tokenizer, self._stop_ids = job.model.tokenizer, job.stop_ids
        self._media = job.model.media if job.uses_media else None
        self._has_towers = job.model.media is not None
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))  # in characters
        self._following(Conversation([probes.ASKING, probes.ANSWERING, probes.ASKING]), 2)
        key = "agent.tool_parser"
        self.parser: ToolParser | None = job.build("tool_parser", parser, {}, key=key) if parser else self._choose(job)

    def context(self, conversation: Conversation, known: int, last_id: int | None) -> Sample:
        """The tokens of all but the first `known` messages, which end with a reply whose last token is `last_id`."""
        if conversation.tools:
            self.require_parser()
        if parts := replace(conversation, messages=conversation.messages[known:]).media:
            self._require_media()
        ids = self._following(conversation, known) if known else token_ids(self._tokenizer, self._text(conversation))
        # A reply that was cut off, or that ended on another token, is closed as the template would.
        array = np.array(ids[1:] if known and ids[0] == last_id else ids, np.int32)
        sample = Sample(array, np.zeros(len(array), bool))
        return self._media.expand(sample, parts) if self._media else sample

    def text(self, ids: Ids) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def answer(self, completion: Completion) -> str:
        """As rewards read a single reply: with its reasoning."""
        ids = completion.ids[: -1 if completion.ids[-1] in self._stop_ids else None]
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)

    def message(self, text: str, tools: list[dict[str, Any]] | None, seed: int) -> tuple[Message, bool]:
        """The reply, and whether it holds a malformed call."""
        functions = [tool["function"] for tool in tools or ()]
        schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        parsed = self.parser.parse(text, schemas) if self.parser else Parsed("", text)
        calls = [
            {"id": _call_id(seed, index), "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(parsed.calls)
        ]
        optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": parsed.content} | {key: v for key, v in optional.items() if v}
        return message, parsed.is_malformed

    def require_parser(self) -> None:
        if not self.parser:
            raise UserError("No installed parser reads this model's tool calls. Set agent.tool_parser.")

    def _require_media(self) -> None:
        if not self._media:
            raise UserError("Images need agent.images=true." if self._has_towers else "The model reads only text.")

    def _text(self, conversation: Conversation, *, open_reply: bool = True) -> str:
        template = ChatTemplate.of(self._tokenizer, conversation.tools)
        return template.render(conversation, open_reply=open_reply, raw_results=True).text

    def _following(self, conversation: Conversation, known: int) -> list[int]:
        """From the token that closes message `known` on. The history before it is not rendered again."""
        reply = conversation.messages[known - 1]
        stand_in = probes.say("assistant", MARK)
        if calls := reply.get("tool_calls"):
            blank = [call | {"function": {"name": call["function"]["name"], "arguments": {"x": ""}}} for call in calls]
            blank[-1]["function"]["arguments"]["x"] = MARK
            stand_in = probes.say("assistant", "", tool_calls=blank)
        window = replace(conversation, messages=[probes.ASKING, stand_in, *conversation.messages[known:]])
        ids = token_ids(self._tokenizer, self._text(window).partition(MARK)[2])
        if (end := next((index for index, token in enumerate(ids) if token in self._stop_ids), None)) is None:
            raise UserError("The chat template does not close a reply with a token at which sampling stops.")
        return ids[end:]

    def _choose(self, job: Job) -> ToolParser | None:
        """The parser that reads back a call as the chat template prints it."""
        asked = Conversation([probes.ASKING], [probes.tool(probes.CALL)])
        try:
            prompt = self._text(asked)
            whole = self._text(replace(asked, messages=[probes.ASKING, probes.CALLING]), open_reply=False)
        except UserError:
            return None
        prompt, whole = (text.rpartition(probes.QUESTION)[2] for text in (prompt, whole))
        ids = token_ids(self._tokenizer, whole.removeprefix(probes.shared_start(prompt, whole)))
        end = next((index for index, token in enumerate(ids) if token in self._stop_ids), len(ids))
        text = self.text(np.array(ids[:end], np.int32))
        for name in job.registry.names("tool_parser"):
            parser: ToolParser = job.build("tool_parser", name, {}, key="agent.tool_parser")
            if parser.parse(text, {probes.CALL: {}}).calls == [(probes.CALL, {"x": "y"})]:
                return parser
        return None


def _call_id(seed: int, index: int) -> str:
    """Of nine letters and digits, as some templates insist."""
    return xxhash.xxh3_64_hexdigest(str(index).encode(), seed)[:9]
