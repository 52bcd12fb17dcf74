"""Checks a reply's final answer: numbers and words directly, the rest with math-verify."""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import math_verify

from relax_core import UserError
from relax_core.builtin.rewards.answers import closing_brace, last_box, plain_number
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Reward, Score

# Its own time limit is an alarm, which fails outside the main thread. Ours replaces it, so its warning is noise.
logging.getLogger("math_verify").setLevel(logging.ERROR)

MAX_LABEL_WORDS = 10
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = Decimal("1e-6"), Decimal("1e-5")

_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\{\w])[^\W\d_]{3,}")
_ANSWER_IS = re.compile(r"answer(?: is:?|:)", re.IGNORECASE)


class Math(Reward):
    default_timeout = 15.0  # A check takes milliseconds or, for an answer like 9^{9^{9^9}}, for ever.

    def check(self, row: Row) -> None:
        expected_answer(row)

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [float(is_correct(reply.text, expected_answer(reply.row))) for reply in replies]


def expected_answer(row: Row) -> str:
    """The answer in a row's label. The checks parse no LaTeX, which would take minutes on a large file."""
    label = row.require_label()
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    text = str(label)
    answer = (_marked_answer(text) or text).strip().strip("$")
    faults = {
        "is not one answer": label is None or isinstance(label, list | dict | bytes),
        "is not a finite number": isinstance(label, float) and plain_number(text) is None,
        "is empty": not answer or answer.endswith("####") or last_box(answer) == "",
        "has unbalanced braces": closing_brace(answer + " }") != len(answer) + 1,
        "is prose with no \\boxed{} or #### answer": len(_WORD.findall(answer)) > MAX_LABEL_WORDS,
    }
    for fault, found in faults.items():
        if found:
            raise UserError(f"{row.place}: the math reward cannot use the label {label!r:.80}, which {fault}.")
    return answer


def is_correct(text: str, expected: str) -> bool:
    answer = _marked_answer(text)
    # math-verify reads a word as a product of letters, so it would accept any anagram.
    if _WORD.search(words := _words(expected)) and words.replace(" ", "").isalpha():
        return words == _words(_ANSWER_IS.split(text)[-1] if answer is None else answer)
    wanted = plain_number(expected)
    if answer is not None:
        if answer.replace(", ", ",") == expected.replace(", ", ","):
            return True
        given = plain_number(answer)
        if wanted is not None and given is not None:
            return abs(given - wanted) <= min(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(wanted))
    parsed = _parse(text if answer is None else _boxed(answer))
    if wanted is not None and parsed and _is_left_to_compute(parsed[0]):
        return False
    return math_verify.verify(_parse_expected(expected), parsed, timeout_seconds=None)


def _is_left_to_compute(answer: Any) -> bool:
    """math-verify does the arithmetic itself, so a policy would learn to repeat the question's "4 - 2"."""
    if getattr(answer, "is_Equality", False):
        return _is_left_to_compute(answer.rhs)
    if not (getattr(answer, "is_Add", False) or getattr(answer, "is_Mul", False)):
        return False
    operands = [operand for operand in answer.args if operand != -1]
    return answer.is_Add or (len(operands) > 1 and all(x.is_Number or x.is_Add or x.is_Mul for x in operands))


def _marked_answer(text: str) -> str | None:
    """The last box, else what follows the last `####`."""
    if (boxed := last_box(text)) is not None:
        return boxed
    _, mark, tail = text.rpartition("####")
    line, _, more = tail.strip().partition("\n")
    # With lines after it, anything but a number is a Markdown heading.
    return line if mark and line and (not more or plain_number(line) is not None) else None


def _words(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r"\1", text).strip("*$. \n").casefold().split())


def _boxed(answer: str) -> str:
    number = plain_number(answer)
    return f"\\boxed{{{answer.strip().strip('$') if number is None else format(number, 'f')}}}"


@lru_cache(1024)
def _parse_expected(expected: str) -> list[Any]:
    return _parse(_boxed(expected))


def _parse(text: str) -> list[Any]:
    return math_verify.parse(text, parsing_timeout=None)
