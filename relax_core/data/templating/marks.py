"""Characters that pass through a chat template, show what it did, and are then taken out."""

import re

from relax_core.data.conversation import Message
from relax_core.data.templating.tokens import Span

# The first two stand for generation tags. A pair of tracers encloses a reply's number within its reasoning, to show
# whether that was printed. An empty pair hides a tag from the template.
_BEGIN, _END, _TRACER = "\ufdd1", "\ufdd2", "\ufdd3"
_MARKS = re.compile(f"({_BEGIN}|{_END}|{_TRACER}[0-9]*{_TRACER})")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


def mark_generation(source: str) -> str:
    """The template with each generation tag printing a mark, under the same scope and whitespace control."""

    def marked(tag: re.Match[str]) -> str:
        left, end, right = tag.groups()
        if end:
            return f"{{%{left} if true %}}{_END}{{% endif %}}{{% endwith {right}%}}"
        return f"{{%{left} with %}}{{% if true %}}{_BEGIN}{{% endif {right}%}}"

    return _GENERATION_TAG.sub(marked, source)


def hide_think_tags(text: str) -> str:
    """Templates cut a reply at these tags, wherever they stand."""
    return text.replace("think>", f"think{_TRACER * 2}>")


def trace_reasoning(reply: Message, index: int) -> bool:
    """Put a tracer into the reply's reasoning, if it has any, and hide the think tags that it only mentions."""
    content, reasoning = reply["content"], reply.get("reasoning_content", "")
    if reasoning.strip():
        reply["reasoning_content"] = _traced(reasoning, index)
        reply["content"] = hide_think_tags(content) if isinstance(content, str) else content
        return True
    if not isinstance(content, str) or "</think>" not in content:
        return False
    block, closing, answer = content.partition("</think>")
    reasoning = block.strip().removeprefix("<think>")
    if "<think>" in reasoning and not block.lstrip().startswith("<think>"):
        reply["content"] = hide_think_tags(content)
        return False
    if reasoning:
        start = len(block.rstrip()) - len(reasoning)
        block = block[:start] + _traced(hide_think_tags(block[start:]), index)
    reply["content"] = block + closing + hide_think_tags(answer)
    return bool(reasoning)


def read_marks(marked: str) -> tuple[str, list[Span], set[int]]:
    """The text without its marks, its generation blocks, and the numbers in its tracers."""
    pieces = _MARKS.split(marked)
    blocks, traced, position, begin = [], set(), 0, 0
    for text, mark in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(text)
        if mark == _BEGIN:
            begin = position
        elif mark == _END:
            blocks.append((begin, position))
        elif number := mark.strip(_TRACER):
            traced.add(int(number))
    return "".join(pieces[::2]), blocks, traced


def _traced(reasoning: str, index: int) -> str:
    end = len(reasoning.rstrip())
    return f"{reasoning[:end]}{_TRACER}{index}{_TRACER}{reasoning[end:]}"
