"""Writes tools, calls, results and reasoning as text, for the templates that have no form of their own for them."""

import json
from typing import Any

from relax_core.data.conversation import Message

TOOLS_PROMPT = (
    "You may call these functions:\n<tools>\n{}\n</tools>\n\n"
    'To call one, write <tool_call>{{"name": <its name>, "arguments": <a JSON object>}}</tool_call>'
)


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], *, has_system: bool) -> list[Message]:
    text, (first, *rest) = TOOLS_PROMPT.format("\n".join(map(_json, tools))), messages
    if first["role"] == "system":
        return [first | {"content": _join("\n\n", first["content"], text)}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": _join("\n\n", text, first["content"])}, *rest]


def with_calls_as_text(message: Message) -> Message:
    functions = map(function_of, message["tool_calls"])
    calls = [_json({"name": function["name"], "arguments": function.get("arguments", {})}) for function in functions]
    text = "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return _without(message, "tool_calls") | {"content": _join("\n", message["content"], text)}


def with_arguments_as_text(message: Message) -> Message:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": function_of(call) | {"arguments": _json(function_of(call).get("arguments", {}))}}

    return message | {"tool_calls": list(map(spelt, message["tool_calls"]))}


def with_reasoning_as_text(message: Message) -> Message:
    text = f"<think>\n{message['reasoning_content'].strip()}\n</think>"
    return _without(message, "reasoning_content") | {"content": _join("\n\n", text, message["content"])}


def with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Results in a row share a turn, since many templates insist that roles alternate."""
    turns: list[Message] = []
    for message, before in zip(messages, [{}, *messages], strict=False):
        if message["role"] == "tool":
            earlier = turns.pop()["content"] if before.get("role") == "tool" else ""
            result = _join("\n", earlier, "<tool_response>", message["content"], "</tool_response>")
            message = {"role": "user", "content": result}
        turns.append(message)
    return turns


def _join(separator: str, *contents: Any) -> Any:
    present = [content for content in contents if content]
    if all(isinstance(content, str) for content in present):
        return separator.join(present)
    return [part for content in present for part in (*as_parts(separator), *as_parts(content))][1:]


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
