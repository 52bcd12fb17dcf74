"""What the three APIs have in common."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from relax_agents.forest import Turn
from relax_agents.session import Ask, Refusal

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # of a stream: its name and data


class Api(Protocol):
    """A module. `read` may raise KeyError, TypeError and the like for a body of the wrong shape."""

    def read(self, body: Json) -> Ask: ...

    def write(self, body: Json, turn: Turn, identity: str) -> Json: ...

    def events(self, body: Json, answer: Json) -> Iterator[Event]: ...

    def error(self, refusal: Refusal) -> Json: ...


def require(body: Json, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse a setting, given by its dotted name, that would change what a reply is."""
    for name, values in allowed.items():
        value: Any = body
        for key in name.split("."):
            value = None if value is None else value.get(key)
        if value is not None and value not in values:
            raise Refusal(f"{name}={json.dumps(value):.80} is not supported in training.", "unsupported_parameter")


def token_limit(value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise Refusal("The limit on tokens must be a whole number above 0.")
    return value


def stop_texts(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(text, [value] if isinstance(value, str) else value or ())))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, not {value!r:.80}")
    return value


def tool(name: Any, description: Any, parameters: Any) -> Json:
    """In one form, whichever API it came by."""
    function = {"name": text(name), "description": text(description or "")}
    return {
        "type": "function",
        "function": function | {"parameters": {"type": "object", "properties": {}} | (parameters or {})},
    }


def image(url: Any) -> Json:
    """The gateway opens no file and no address for a caller."""
    if not text(url).startswith("data:"):
        raise Refusal("An image must be sent as base64 data.", "unsupported_parameter")
    return {"type": "image", "image": base64.b64decode(url.partition(",")[2], validate=True)}


def part(given: Json) -> Json:
    match given["type"]:
        case "text" | "input_text" | "output_text":
            return {"type": "text", "text": text(given["text"])}
        case "image_url" | "input_image":
            return image(url["url"] if isinstance(url := given.get("image_url") or "", dict) else url)
        case "image":
            return image(f"data:,{given['source']['data']}" if given["source"]["type"] == "base64" else "")
    raise Refusal(f"Content of the type {given['type']!r:.80} is not supported.", "unsupported_parameter")


def content(given: str | Iterable[Json] | None) -> str | list[Json]:
    """Text, unless it has images."""
    if given is None or isinstance(given, str):
        return given or ""
    parts = list(map(part, given))
    return parts if any(each["type"] != "text" for each in parts) else "".join(each["text"] for each in parts)


def is_cut(turn: Turn) -> bool:
    return turn.completion.stop == "length"


def openai_error(refusal: Refusal) -> Json:
    return {"error": {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}}
