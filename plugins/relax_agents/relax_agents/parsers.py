"""Tool-call parsers: from the text that a model wrote to its reasoning, its words and its calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from relax_agents.values import strict_json

Schemas = Mapping[str, Any]  # of each tool's parameters, by its name
Call = tuple[str, dict[str, Any]]


@dataclass
class Parsed:
    reasoning: str
    content: str
    calls: list[Call] = field(default_factory=list)
    is_malformed: bool = False  # A call could not be read, and so is still in `content`.


class ToolParser(ABC):
    # Finds each call, well formed or not. Its first group is given to `read_call`.
    pattern: ClassVar[re.Pattern[str]] = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|\Z)")
    reasoning_marks: ClassVar[tuple[str, str]] = ("<think>", "</think>")

    @abstractmethod
    def read_call(self, text: str, schemas: Schemas) -> Call:
        """Raise ValueError if it is malformed."""

    def parse(self, text: str, schemas: Schemas) -> Parsed:
        """With no schemas, nothing is a call."""
        opening, closing = self.reasoning_marks
        # Some generation prompts have opened the reasoning already.
        if closing in text or text.lstrip().startswith(opening):
            reasoning, _, text = text.partition(closing)
            parsed = Parsed(reasoning.lstrip().removeprefix(opening).strip(), text.lstrip())
        else:
            parsed = Parsed("", text)

        def take(match: re.Match[str]) -> str:
            try:
                parsed.calls.append(self.read_call(match[1], schemas))
            except ValueError:
                parsed.is_malformed = True
                return match[0]
            return ""

        rest = self.pattern.sub(take, parsed.content) if schemas else parsed.content
        parsed.content = rest.strip() if parsed.calls else rest
        return parsed


class Hermes(ToolParser):
    arguments_key = "arguments"

    def read_call(self, text: str, schemas: Schemas) -> Call:
        match strict_json(text):
            case {"name": str(name), **rest} if name and isinstance(given := rest.get(self.arguments_key, {}), dict):
                return name, given
        raise ValueError(text)


class Llama3(Hermes):
    pattern = re.compile(r'(?s)\A\s*(?:<\|python_tag\|>)?(\{\s*"(?:name|type)".*)')
    arguments_key = "parameters"


class QwenXml(ToolParser):
    _FUNCTION = re.compile(r"(?s)\s*<function=([^>\n]+)>(.*)</function>\s*")
    _PARAMETER = re.compile(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")

    def read_call(self, text: str, schemas: Schemas) -> Call:
        if not (function := self._FUNCTION.fullmatch(text)) or self._PARAMETER.sub("", function[2]).strip():
            raise ValueError(text)
        properties = schemas.get(function[1], {}).get("properties", {})
        given = self._PARAMETER.findall(function[2])
        return function[1], {name: self._value(value, properties.get(name)) for name, value in given}

    @staticmethod
    def _value(text: str, schema: Any) -> Any:
        """The format quotes nothing, so only the schema tells the text 1 from the number."""
        choices = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
        if any("string" in choice.get("type", ()) for choice in choices):
            return text
        try:
            return strict_json(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return text


class Gemma4(ToolParser):
    pattern = re.compile(r"(?s)<\|tool_call>(.*?)(?:<tool_call\|>|\Z)")
    reasoning_marks = ("<|channel>thought", "<channel|>")
    _STRING_OR_KEY = re.compile(r'(?s)<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<]+)(?=\s*:)')

    def read_call(self, text: str, schemas: Schemas) -> Call:
        if not (call := re.fullmatch(r"(?s)call:([^\s{]+)(\{.*\})\s*", text)):
            raise ValueError(text)
        quoted = self._STRING_OR_KEY.sub(lambda match: json.dumps(match[2] or match[1]), call[2])
        return call[1], strict_json(quoted)
