"""The verdict rule: which verdicts there are, what each scores, and how one is read from a judge."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from relax_core import UserError
from relax_genrm.judge import Answer, NoVerdict

GAP = r"[\s*_`]*"  # spaces and Markdown
# No quotation mark is among these.
ENDING = r"[\s*_`.!\])}$]*\Z"


def scores_of(verdicts: Any) -> dict[str, float]:
    """From a mapping, or a list from worst to best, whose scores then rise evenly from 0 to 1."""
    if isinstance(verdicts, list):
        pairs = [(word, index / max(len(verdicts) - 1, 1)) for index, word in enumerate(verdicts)]
    else:
        pairs = list(verdicts.items()) if isinstance(verdicts, Mapping) else []
    pairs = [(word_of(word), score) for word, score in pairs]
    distinct = len({word.casefold() for word, _ in pairs if word}) == len(pairs) > 1
    if not (distinct and all(is_number(score) for _, score in pairs)):
        raise UserError(
            "verdicts must be two or more different words, from worst to best as in [No, Yes], "
            "or each with its score as in {unsafe: -1, safe: 0}."
        )
    return {word: float(score) for word, score in pairs}


def word_of(verdict: Any) -> str:
    """YAML reads an unquoted Yes or No as a boolean."""
    return ("Yes" if verdict else "No") if isinstance(verdict, bool) else str(verdict).strip()


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


class Rule:
    def __init__(self, scores: Mapping[str, float], marker: str) -> None:
        """A generated verdict ends the answer, and follows `marker`. With no marker it is the whole answer."""
        self.words, self._marker = list(scores), marker.strip()
        self._scores = {word.casefold(): score for word, score in scores.items()}
        choice = "|".join(map(re.escape, self.words))
        lead = GAP.join(map(re.escape, "".join(marker.split())))
        self._stated = re.compile(rf"{lead}{GAP}({choice}){ENDING}" if lead else rf"\A{GAP}({choice}){ENDING}", re.I)
        self._quoted = re.compile(rf"{lead}(?={GAP}(?:{choice}))" if lead else "(?!)", re.I)

    @property
    def instruction(self) -> str:
        choices = f"{', '.join(self.words[:-1])} or {self.words[-1]}"
        if not self._marker:
            return f"Answer with only {choices}."
        return f'End your answer with "{self._marker}" followed by {choices}.'

    def defused(self, reply: str) -> str:
        """So that a judge which repeats the reply does not state a verdict."""
        return self._quoted.sub(r"\g<0> (quoted)", reply)

    def read(self, answer: Answer) -> float | NoVerdict:
        if not answer.finished:
            return NoVerdict("The judge's answer was cut off. Raise its sampling.max_new_tokens.")
        if not (match := self._stated.search(answer.text)) or (score := self._scores.get(match[1].casefold())) is None:
            return NoVerdict(f"The judge's answer does not end with a verdict: {answer.text[-120:]!r}")
        return score

    def expected(self, probabilities: Sequence[float], least: float) -> float | NoVerdict:
        total = sum(probabilities)
        if not (total > 0 and total >= least):
            return NoVerdict(
                f"The judge's first token is a verdict with less than min_probability={least:g}. "
                "Change the template or the verdicts, or set mode=generate."
            )
        return sum(p * score for p, score in zip(probabilities, self._scores.values(), strict=True)) / total
