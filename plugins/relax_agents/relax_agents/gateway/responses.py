"""OpenAI's Responses. Nothing is stored, so each request holds the whole history."""

import json
import time
from collections.abc import Iterator
from typing import Any

from relax_agents.forest import Turn
from relax_agents.gateway import api, chat
from relax_agents.gateway.api import Event, Json
from relax_agents.session import Ask, Refusal

ALLOWED: dict[str, tuple[Any, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "tool_choice": ("auto", "none"),
    "text.format.type": ("text",),
    "top_logprobs": (0,),
}

error = api.openai_error


def read(body: Json) -> Ask:
    api.require(body, ALLOWED)
    messages = [{"role": "system", "content": api.content(body["instructions"])}] if body.get("instructions") else []
    for item in [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]:
        _add(messages, item)
    tools = []
    for tool in body.get("tools") or ():
        api.require(tool, {"type": ("function",)})
        tools.append(api.tool(tool["name"], tool.get("description"), tool.get("parameters")))
    limit, may_call = api.token_limit(body.get("max_output_tokens")), body.get("tool_choice") != "none"
    return Ask(chat.normal(messages), tools or None, max_tokens=limit, may_call=may_call)


def _add(messages: list[Json], item: Json) -> None:
    """The items of one reply become one message."""

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    match item.get("type") or "message":
        case "message" if item["role"] == "assistant":
            reply()["content"] += api.content(item["content"])
        case "message":
            messages.append({"role": item["role"], "content": api.content(item["content"])})
        case "reasoning":
            reply()["reasoning_content"] = "".join(p["text"] for p in item.get("content") or item.get("summary") or ())
        case "function_call":
            reply()["tool_calls"].append({"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]})
        case "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": api.content(item["output"])})
        case other:
            raise Refusal(f"Items of the type {other!r:.80} are not supported.", "unsupported_parameter")


def write(body: Json, turn: Turn, identity: str) -> Json:
    message, status = turn.message, "incomplete" if api.is_cut(turn) else "completed"
    output: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        output.append(
            {"type": "reasoning", "id": f"rs_{identity}", "summary": [{"type": "summary_text", "text": reasoning}]}
        )
    if message["content"] or "tool_calls" not in message:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        output.append(
            {"type": "message", "id": f"msg_{identity}", "role": "assistant", "status": status, "content": [text]}
        )
    for call in message.get("tool_calls", ()):
        names = {"id": f"fc_{call['id']}", "call_id": call["id"], "name": call["function"]["name"]}
        arguments = json.dumps(call["function"]["arguments"])
        output.append({"type": "function_call", **names, "arguments": arguments, "status": "completed"})
    return {
        "id": f"resp_{identity}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.get("model") or "",
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if api.is_cut(turn) else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": len(turn.prompt.ids),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(turn.completion.ids),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": turn.length,
        },
    }


def events(body: Json, answer: Json) -> Iterator[Event]:
    begun: Json = answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps = [
        ("created", {"response": begun}),
        ("in_progress", {"response": begun}),
        *(step for index, item in enumerate(answer["output"]) for step in _item_steps(index, item)),
        (answer["status"], {"response": answer}),
    ]
    for number, (name, data) in enumerate(steps):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **data}


def _item_steps(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"output_index": index, "item_id": item["id"]}
    field = {"function_call": "arguments", "message": "content", "reasoning": "summary"}[item["type"]]
    yield "output_item.added", {"output_index": index, "item": item | {field: item[field][:0]}}
    if field == "arguments":
        yield "function_call_arguments.delta", place | {"delta": item[field]}
        yield "function_call_arguments.done", place | {"arguments": item[field], "name": item["name"]}
    else:
        (part,), place = item[field], place | {f"{field}_index": 0}
        whole, text = (
            ("content_part", "output_text")
            if field == "content"
            else ("reasoning_summary_part", "reasoning_summary_text")
        )
        yield f"{whole}.added", place | {"part": part | {"text": ""}}
        yield f"{text}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{text}.done", place | {"text": part["text"], "logprobs": []}
        yield f"{whole}.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
