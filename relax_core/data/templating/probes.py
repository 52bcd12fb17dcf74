"""Made-up conversations, whose words show what a chat template prints and where."""

import re
from itertools import takewhile
from typing import Any, NamedTuple

from relax_core.data.conversation import Message

SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT, TOOL, CALL = (f"Probe{letter}word" for letter in "SQATRFC")
CALL_ID = "probe1234"  # Mistral's templates want nine letters and digits.
_PIECE = re.compile(r"<[^<>]*>|\[[^][]*]|.", re.DOTALL)


def say(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def tool(name: str = TOOL) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name: str = CALL) -> dict[str, Any]:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": {"x": "y"}}}


ASKING, ANSWERING = say("user", QUESTION), say("assistant", ANSWER)
CALLING = say("assistant", "", tool_calls=[call()])
RETURNING = say("tool", RESULT, tool_call_id=CALL_ID, name=CALL)


class Outline(NamedTuple):
    """A message without its words. Rows with the same outlines lose the same things in a template."""

    role: str
    has_text: bool
    calls: int

    @classmethod
    def of(cls, message: Message) -> "Outline":
        content = message["content"]
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        return cls(message["role"], bool(text.strip()), len(message.get("tool_calls") or ()))


def stand_in(outlines: tuple[Outline, ...]) -> tuple[list[Message], dict[str, str]]:
    """Messages with these outlines, and what each of their words stands for."""
    messages, meanings = [], {}
    for number, (role, has_text, calls) in enumerate(outlines, 1):
        text, names = f"Probe{number}word" * has_text, [f"Probe{number}call{index}word" for index in range(calls)]
        fields = {"tool_calls": list(map(call, names))} if calls else {}
        messages.append((RETURNING if role == "tool" else fields) | say(role, text))
        meanings[text] = f"the text of message {number} ({role})"
        meanings |= dict.fromkeys(names, f"a tool call of message {number}")
    return messages, meanings


def shared_start(*texts: str) -> str:
    """What all the texts begin with. It never ends within a tag."""
    columns = zip(*map(_PIECE.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
