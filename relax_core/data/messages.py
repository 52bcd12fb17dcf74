"""Reads OpenAI and ShareGPT messages, and their tools, into the normal form."""

import re
from typing import Any

from relax_core.data.conversation import Message
from relax_core.data.record import Record, decoded, is_blank
from relax_core.errors import UserError, suggest

KEPT = ("name", "tool_calls", "tool_call_id", "reasoning_content", "learn")
CALL_ROLES = ("function_call", "tool_call")  # Their content is the call.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "tool_response"), "tool"),
}
OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def messages_in(record: Record, key: str) -> list[Any] | None:
    """The messages that a column holds, unchecked, or None if it holds plain text."""
    value = record.get(key)
    found = decoded(value)
    if isinstance(found, str) and OPENS_MESSAGES.match(found):
        # pandas writes Python's quotes into a CSV, which must not be learnt as text.
        raise record.error(f"{key} looks like messages but is not valid JSON. Write it with json.dumps.")
    found = [found] if isinstance(found, dict) else found
    if not isinstance(found, list):
        return None
    return found if not isinstance(value, str) or any(map(_is_message, found)) else None


def read_messages(messages: list[Any], place: str) -> list[Message]:
    """Content that is a list of parts is left for `attach_media`."""
    return [_message(message, f"{place}, message {number}") for number, message in enumerate(messages, 1)]


def read_tools(record: Record) -> list[dict[str, Any]] | None:
    listed = record.structure("tools", list, "a list of tools")
    # OpenAI's older name, which goes with `function_call`. Other datasets use it for other things.
    if not listed and isinstance(older := decoded(record.get("functions")), list):
        listed = [tool for tool in older if isinstance(tool, dict) and tool.keys() & {"parameters", "function"}]
    tools = [decoded(tool) for tool in listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise record.error("each of the tools must be an object.")
    return [
        tool if "type" in tool else {"type": "function", "function": tool.get("function", tool)} for tool in tools
    ] or None


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if not system or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value.keys() & {"role", "from"})
        and bool(value.keys() & {"content", "value", "tool_calls"})
    )


def _message(given: Any, place: str) -> Message:
    # Templates test for a key, so one that is null must go.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if role is None:
        raise UserError(f"{place} must be an object with a role and content, not {given!r:.80}.")
    if (role := str(role).strip().lower()) not in ROLES:
        raise UserError(f"{place}: the role cannot be {role!r:.80}. {suggest(role, ROLES)}")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in CALL_ROLES and not calls:
        calls, content = content or "", ""
    if calls is not None and (calls := decoded(calls)) != []:
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := message.get("reasoning") or message.get("thinking"):
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    if not isinstance(message.get("reasoning_content", ""), str):
        raise UserError(f"{place}: reasoning_content must be text.")
    if content is None and message.keys() & {"tool_calls", "reasoning_content"}:
        content = ""
    if not isinstance(content, str | list):
        raise UserError(f"{place}: the content must be text or a list of parts, not {content!r:.80}.")

    learn = message.pop("learn", message.pop("weight", None))
    if learn not in (None, 0, 1):
        raise UserError(f"{place}: weight must be 0 or 1, and learn true or false, not {learn!r:.80}.")
    if learn is not None and ROLES[role] == "assistant":
        message["learn"] = bool(learn)
    return {"role": ROLES[role], "content": content} | {key: message[key] for key in KEPT if key in message}


def _call(call: Any, place: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{place}: a tool call must be an object with a name and arguments, not {call!r:.80}.")
    arguments = {} if is_blank(function.get("arguments")) else decoded(function["arguments"])
    if not isinstance(arguments, dict):
        raise UserError(f"{place}: the arguments of {function['name']} must be a JSON object, not {arguments!r:.80}.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
