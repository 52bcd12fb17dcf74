"""A verdict on each reply by itself: as a whole, against a reference, or on each criterion of a rubric."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relax_core import UserError, option
from relax_core.data.record import decoded
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.interfaces.reward import Reply, Resource, Score
from relax_core.job import Job
from relax_genrm.judge import NoVerdict
from relax_genrm.prompts import Template
from relax_genrm.reward import Judged
from relax_genrm.verdicts import is_number, scores_of, word_of

EXCHANGE = "Judge the response to this request.\n\n<request>\n{prompt}\n</request>\n\n{response}\n\n"
WHOLE = EXCHANGE + "Is the response correct and helpful?"
BY_CRITERION = EXCHANGE + "Does the response meet this criterion?\n{criterion}"
CRITERION_KEYS = {"criterion", "weight", "points"}


class Criterion(NamedTuple):
    case: dict[str, str]
    weight: float


@dataclass
class Pointwise(Judged):
    reply_slots = ("response",)

    verdicts: Any = option(None, "Words from worst to best, or each with its score. Default: [No, Yes].")
    rubric: dict[str, Any] = option({}, "Named criteria, each judged in the place of {criterion} and logged.")
    rubric_key: str | None = option(None, "A column that lists each row's own criteria, in place of rubric.")

    def __post_init__(self) -> None:
        if isinstance(self.verdicts, Mapping):  # Saved with the run as JSON, whose keys are text.
            self.verdicts = {word_of(verdict): score for verdict, score in self.verdicts.items()}

    def prepare(self, job: Job, resources: dict[str, Resource]) -> None:
        if self.rubric and self.rubric_key:
            raise UserError("set rubric or rubric_key, not both.")
        if "score" in self.rubric:
            raise UserError("a criterion cannot be named score. Choose another name.")
        for name, given in self.rubric.items():  # A row's own criteria may have other fields.
            if isinstance(given, Mapping) and (unknown := sorted(map(str, given.keys() - CRITERION_KEYS))):
                raise UserError(f"rubric.{name} has no key {unknown[0]}. {suggest(unknown[0], CRITERION_KEYS)}")
        if self.rubric or self.rubric_key:
            template = Template(self.template or BY_CRITERION, ("response", "criterion"))
        else:
            template = Template(self.template or WHOLE, ("response",))
        self._criteria = _criteria(list(self.rubric.values()), "rubric") if self.rubric else [Criterion({}, 1.0)]
        self.set_up(job, resources, template, scores_of(["No", "Yes"] if self.verdicts is None else self.verdicts))

    def check(self, row: Row) -> None:
        self.check_case(row, max((criterion.case for criterion in self._criteria_of(row)), key=lambda c: len(str(c))))

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        row, criteria = replies[0].row, self._criteria_of(replies[0].row)
        cases = [{"response": reply.text} | criterion.case for reply in replies for criterion in criteria]
        scores = iter(self.ask(row, cases, replies[0].step))
        return [self._total(criteria, [next(scores) for _ in criteria]) for _ in replies]

    def _criteria_of(self, row: Row) -> list[Criterion]:
        if not self.rubric_key:
            return self._criteria
        return _criteria(decoded(row.metadata.get(self.rubric_key)), f"{row.place}: {self.rubric_key}")

    def _total(self, criteria: list[Criterion], scores: list[float | NoVerdict]) -> Score:
        total = 0.0
        for criterion, score in zip(criteria, scores, strict=True):
            if isinstance(score, NoVerdict):
                return score
            total += criterion.weight * score
        most = sum(max(criterion.weight, 0) for criterion in criteria)
        return {"score": total / most, **dict(zip(self.rubric, scores, strict=False))}


def _criteria(listed: Any, place: str) -> list[Criterion]:
    criteria = []
    for item in listed if isinstance(listed, list) else ():
        given = item if isinstance(item, Mapping) else {"criterion": item}
        text, weight = given.get("criterion"), given.get("weight", given.get("points", 1))
        if not (isinstance(text, str) and text.strip() and is_number(weight)):
            raise UserError(f"{place}: a criterion is text, or {{criterion: TEXT, weight: NUMBER}}, not {item!r:.80}.")
        criteria.append(Criterion({"criterion": text}, weight))
    if not any(criterion.weight > 0 for criterion in criteria):
        raise UserError(f"{place} must list criteria, at least one of them with a positive weight.")
    return criteria
