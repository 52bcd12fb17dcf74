"""OpenAI's Chat Completions."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from relax_agents.forest import Turn
from relax_agents.gateway import api
from relax_agents.gateway.api import Event, Json
from relax_agents.images import data_url
from relax_agents.session import Ask, Refusal
from relax_core import UserError
from relax_core.data.conversation import Message
from relax_core.data.media_files import read_image
from relax_core.data.messages import read_messages

ALLOWED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "response_format.type": ("text",),
    "logprobs": (False,),
    "logit_bias": ({},),
    "functions": ([],),
    "audio": (),
}
# These would reach the renderer itself, and not the template.
RENDERER_KEYS = {"chat_template", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}

error = api.openai_error


def read(body: Json) -> Ask:
    api.require(body, ALLOWED)
    limit = api.token_limit(body.get("max_completion_tokens", body.get("max_tokens")))
    stop, may_call = api.stop_texts(body.get("stop")), body.get("tool_choice") != "none"
    return replace(read_conversation(body), max_tokens=limit, stop=stop, may_call=may_call)


def read_conversation(body: Json) -> Ask:
    functions = [tool["function"] for tool in body.get("tools") or ()]
    tools = [api.tool(each["name"], each.get("description"), each.get("parameters")) for each in functions]
    options = dict(body.get("chat_template_kwargs") or {})
    if not all(isinstance(value, bool | int | str) for value in options.values()) or options.keys() & RENDERER_KEYS:
        raise Refusal("chat_template_kwargs may hold only plain values for the template.")
    given = [message | {"content": api.content(message.get("content"))} for message in body["messages"]]
    return Ask(normal(given), tools or None, options)


def normal(messages: list[Json]) -> list[Message]:
    """Few chat templates know the role `developer`."""
    read = read_messages(messages, "The request")
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in read]


def write_message(message: Message) -> Json:
    written = dict(message)
    if isinstance(message["content"], list):
        written["content"] = list(map(_write_part, message["content"]))
    if calls := message.get("tool_calls"):
        written["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in calls
        ]
        written["content"] = written["content"] or None
    return written


def _write_part(part: Json) -> Json:
    if part["type"] not in ("text", "image"):
        raise UserError(f"An agent can be sent images, but no {part['type']}.")
    return part if "text" in part else {"type": "image_url", "image_url": {"url": data_url(read_image(part["image"]))}}


def write(body: Json, turn: Turn, identity: str) -> Json:
    finish = "length" if api.is_cut(turn) else "tool_calls" if "tool_calls" in turn.message else "stop"
    counts = {"prompt_tokens": len(turn.prompt.ids), "completion_tokens": len(turn.completion.ids)}
    return {
        "id": f"chatcmpl-{identity}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.get("model", ""),
        "choices": [{"index": 0, "message": write_message(turn.message), "finish_reason": finish, "logprobs": None}],
        "usage": counts | {"total_tokens": turn.length},
    }


def events(body: Json, answer: Json) -> Iterator[Event]:
    (choice,) = answer["choices"]
    chunk, delta = answer | {"object": "chat.completion.chunk", "usage": None}, dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield None, chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield None, chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        yield None, chunk | {"choices": [], "usage": answer["usage"]}
    yield None, "[DONE]"
