"""Fills a judge's template. It is read once, so nothing that is put into it is ever read as a template."""

import json
import re
from collections.abc import Mapping
from typing import Any

from relax_core import UserError
from relax_core.data.rows import Row
from relax_core.errors import suggest

# Any other braces are text, as in \boxed{} or JSON.
PLACEHOLDER = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")
FENCE = re.compile(r"<(?=[\s/]*response)", re.IGNORECASE)


class Template:
    def __init__(self, text: str, given: tuple[str, ...]) -> None:
        """`given` are the names that the reward fills in, and so must be there. The others come from the row."""
        self._text = text
        names = {match[2] for match in PLACEHOLDER.finditer(text) if match[2]}
        if missing := [name for name in given if name not in names]:
            raise UserError(f"the template has no {{{missing[0]}}}.")
        self._columns = sorted(names.difference(given))

    def values_of(self, row: Row) -> dict[str, str]:
        known = row.metadata | {"prompt": _transcript(row.prompt), "label": row.label}
        for name in self._columns:
            if name == "label":
                row.require_label()
            if known.get(name) is None:
                advice = suggest(name, [key for key, value in known.items() if value is not None])
                raise UserError(f"{row.place} has no {name}, which the judge's template has in braces. {advice}")
        return {name: _text(known[name]) for name in self._columns}

    def fill(self, values: Mapping[str, str]) -> str:
        return PLACEHOLDER.sub(lambda match: values[match[2]] if match[2] else f"{{{match[1]}}}", self._text)


def fenced(slot: str, text: str) -> str:
    """A reply between tags, which it can neither close nor open again: <response>, or <response A> for response_a."""
    name = f"response {slot.partition('_')[2].upper()}".strip()
    return f"<{name}>\n{FENCE.sub('&lt;', text)}\n</{name}>"


def _transcript(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return _content(prompt[0])
    return "\n\n".join(f"{message['role']}: {_content(message)}" for message in prompt)


def _content(message: dict[str, Any]) -> str:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part.get("text", f"[{part['type']}]") for part in content)
    return text + "".join(f"\n{_text(call['function'])}" for call in message.get("tool_calls", ()))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
