"""Rewards that compare text with the label."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from relax_core import UserError
from relax_core.builtin.rewards.answers import last_box, last_tagged
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Reward, Score

ARTICLES = ("a", "an", "the")


class F1(Reward):
    """A label may be a list of accepted answers, of which the best counts."""

    def check(self, row: Row) -> None:
        if isinstance(row.require_label(), dict) or not any(map(_words, _accepted(row))):
            raise UserError(f"{row.place}: F1 needs words, or a list of answers, as the label, not {row.label!r:.80}.")

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [max(_f1(self._answer(reply.text), label) for label in _accepted(reply.row)) for reply in replies]

    def _answer(self, text: str) -> str:
        return text


class BoxedF1(F1):
    def _answer(self, text: str) -> str:
        return (last_box(text) or "").replace("\\text{", "{")


class MultipleChoice(Reward):
    def check(self, row: Row) -> None:
        if isinstance(row.require_label(), list | dict) or not _right_choice(row):
            raise UserError(f"{row.place}: multiple_choice needs one choice as the label, not {row.label!r:.80}.")

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [float(_choice(last_tagged(reply.text) or "") == _right_choice(reply.row)) for reply in replies]


def _accepted(row: Row) -> list[str]:
    return [str(label) for label in (row.label if isinstance(row.label, list) else [row.label])]


def _words(text: str) -> Counter[str]:
    """Without case, punctuation and symbols; and without articles, unless they are all there is."""
    words = "".join(char for char in text.casefold() if unicodedata.category(char)[0] not in "PS").split()
    return Counter([word for word in words if word not in ARTICLES] or words)


def _f1(answer: str, label: str) -> float:
    given, wanted = _words(answer), _words(label)
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0


def _right_choice(row: Row) -> str:
    tagged = last_tagged(str(row.label))
    return _choice(str(row.label) if tagged is None else tagged)


def _choice(text: str) -> str:
    return text.strip().rstrip(".").strip("()").casefold()
