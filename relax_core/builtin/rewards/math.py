"""Checks a reply's final answer with math-verify."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import math_verify

from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Reward, Score

# Its own time limit is an alarm, which fails outside the main thread. Ours replaces it, so its warning is noise.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class Math(Reward):
    def check(self, row: Row) -> None:
        row.require_label()

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [float(is_correct(reply.text, str(reply.row.label))) for reply in replies]


def is_correct(text: str, label: str) -> bool:
    """The answer is the last box, else the last expression. A label may be a worked solution with `####` or a box."""
    expected = _parse_label(label)
    if not expected:
        raise ValueError(f"math-verify cannot read the label {label!r:.80}")
    return math_verify.verify(expected, _parse(last_box(text) or text), timeout_seconds=None)


def last_box(text: str) -> str | None:
    """The last `\\boxed{...}`, with its command and braces."""
    start = text.rfind("\\boxed{")
    depth = 0
    for end in range(start, len(text)) if start >= 0 else ():
        depth += (text[end] == "{") - (text[end] == "}")
        if text[end] == "}" and depth == 0:
            return text[start : end + 1]
    return None


@lru_cache(1024)
def _parse_label(label: str) -> list[Any]:
    answer = label.rpartition("####")[2].strip()
    return _parse(last_box(answer) or f"\\boxed{{{answer.strip('$')}}}")


def _parse(text: str) -> list[Any]:
    return math_verify.parse(text, parsing_timeout=None)
