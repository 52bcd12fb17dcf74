"""Offers Python functions as tools, and answers a reply's calls."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from PIL.Image import Image
from transformers.utils import get_json_schema

from relax_agents.environments.threads import resolved
from relax_agents.images import image_part
from relax_core import UserError
from relax_core.data.conversation import Message
from relax_core.errors import describe

MALFORMED = "Error: the tool call could not be read. Check its format, and call again."


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:
        raise UserError(f"a tool needs type hints, and a docstring with an `Args:` section. {error}") from error


def content_of(value: Any) -> str | list[dict[str, Any]]:
    """Text, an image, or a list of both. Anything else is written as JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Image) for item in items):
        return [image_part(item) if isinstance(item, Image) else {"type": "text", "text": str(item)} for item in items]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        functions = list(functions)
        self.schemas = list(map(schema_of, functions))
        self._functions = {function.__name__: function for function in functions}
        if len(self._functions) < len(functions):
            raise UserError("two tools have the same name.")

    def answer(self, reply: Message) -> list[Message]:
        """A message for each call, and none if the reply is final. The model is told of its mistakes."""
        answers = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
            | {"content": self._result(**call["function"])}
            for call in reply.get("tool_calls", ())
        ]
        return [*answers, {"role": "user", "content": MALFORMED}] if reply.get("malformed") else answers

    def _result(self, name: str, arguments: dict[str, Any]) -> str | list[dict[str, Any]]:
        if name not in self._functions:
            return f"Error: there is no tool {name}. The tools are: {', '.join(self._functions)}."
        try:
            return content_of(resolved(self._functions[name](**arguments)))
        except UserError:
            raise
        except Exception as error:
            return f"Error: {describe(error)}"
