"""The reward of the DAPO recipe, whose prompts ask for a last line `Answer: <integer>`."""

import re
from collections.abc import Sequence
from decimal import Decimal

from relax_core import UserError
from relax_core.builtin.rewards.answers import last_box, plain_number
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Reward, Score

TAIL_CHARACTERS = 300

_ANSWER_LINE = re.compile(r"answer[\s*]*:[\s*]*(.+)", re.IGNORECASE)


class Dapo(Reward):
    def check(self, row: Row) -> None:
        number = plain_number(str(row.require_label()))
        if number is None or number != int(number):
            raise UserError(f"{row.place}: the dapo reward needs an integer label, not {row.label!r:.80}. Try math.")

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        correct = [_answer(reply.text) == plain_number(str(reply.row.label)) for reply in replies]
        return [{"score": 1.0 if right else -1.0, "acc": float(right)} for right in correct]


def _answer(text: str) -> Decimal | None:
    if not (lines := _ANSWER_LINE.findall(text[-TAIL_CHARACTERS:])):
        return None
    answer = last_box(lines[-1]) or lines[-1]
    return plain_number(answer.rpartition("=")[2].replace("\\(", "").replace("\\)", ""))
