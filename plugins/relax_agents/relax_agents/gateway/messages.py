"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from relax_agents.forest import Turn
from relax_agents.gateway import api, chat
from relax_agents.gateway.api import Event, Json
from relax_agents.session import Ask, Refusal

ALLOWED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice.type": ("auto", "none"),
    "output_config.format": (),
    "mcp_servers": ([],),
}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


def error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def read(body: Json) -> Ask:
    api.require(body, ALLOWED)
    messages = [{"role": "system", "content": api.content(body["system"])}] if body.get("system") else []
    messages += [message for given in body["messages"] for message in _messages(given)]
    tools = []
    for tool in body.get("tools") or ():
        api.require(tool, {"type": ("custom",)})
        tools.append(api.tool(tool["name"], tool.get("description"), tool["input_schema"]))
    return Ask(
        chat.normal(messages),
        tools or None,
        max_tokens=api.token_limit(body.get("max_tokens")),
        stop=api.stop_texts(body.get("stop_sequences")),
        may_call=(body.get("tool_choice") or {}).get("type") != "none",
    )


def _messages(given: Json) -> Iterator[Json]:
    """Each tool's result is a message of its own."""
    blocks = [{"type": "text", "text": given["content"]}] if isinstance(given["content"], str) else given["content"]
    message: Json = {"role": given["role"], "tool_calls": []}
    parts = []
    for block in blocks:
        match block["type"]:
            case "tool_result":
                yield {
                    "role": "tool",
                    "tool_call_id": block["tool_use_id"],
                    "content": api.content(block.get("content")),
                }
            case "tool_use":
                message["tool_calls"].append({"id": block["id"], "name": block["name"], "arguments": block["input"]})
            case "thinking":
                message["reasoning_content"] = block["thinking"]
            case _:
                parts.append(block)
    if parts or given["role"] == "assistant":
        yield message | {"content": api.content(parts)}


def write(body: Json, turn: Turn, identity: str) -> Json:
    message = turn.message
    calls = message.get("tool_calls", ())
    blocks: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": identity})
    if message["content"] or not calls:
        blocks.append({"type": "text", "text": message["content"]})
    for call in calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    ending = "tool_use" if calls else "stop_sequence" if turn.stop_text else "end_turn"
    return {
        "id": f"msg_{identity}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", ""),
        "content": blocks,
        "stop_reason": "max_tokens" if api.is_cut(turn) else ending,
        "stop_sequence": turn.stop_text,
        "usage": {"input_tokens": len(turn.prompt.ids), "output_tokens": len(turn.completion.ids)},
    }


def events(body: Json, answer: Json) -> Iterator[Event]:
    def event(name: str, **data: Any) -> Event:
        return name, {"type": name, **data}

    ending = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
    usage = answer["usage"] | {"output_tokens": 0}
    yield event("message_start", message=answer | dict.fromkeys(ending) | {"content": [], "usage": usage})
    for index, block in enumerate(answer["content"]):
        if block["type"] == "tool_use":
            blank: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            blank = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in blank]
        yield event("content_block_start", index=index, content_block=block | blank)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta=ending, usage=answer["usage"])
    yield event("message_stop")
