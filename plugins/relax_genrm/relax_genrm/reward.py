"""What the judged rewards share: a judge, a template and a verdict rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np

from relax_core import UserError, option
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.interfaces.reward import ModelReward, Resource
from relax_core.job import Job
from relax_genrm.instances import build_judge, default_name, read_judges
from relax_genrm.judge import Chat, Judge, NoVerdict
from relax_genrm.prompts import Template, fenced
from relax_genrm.verdicts import Rule

# The values of one prompt's placeholders, apart from the row's.
type Case = Mapping[str, str]


@dataclass
class Judged(ModelReward):
    # The placeholders that hold the policy's text.
    reply_slots: ClassVar[tuple[str, ...]]

    judge: str | None = option(None, "Its name under judges. Default: the only one, or else __default__.")
    template: str | None = option(None, "The judge's prompt. {prompt}, {label} and {COLUMN} come from the row.")
    mode: str = option("fast", "Expect a score from the first token, or read an answer.", choices=("fast", "generate"))
    marker: str = option("Verdict:", "What a generated verdict follows. If empty, it is the whole answer.")
    min_probability: float = option(
        0.05, "In the fast mode, the verdicts together must be this likely.", at_least=0, at_most=1
    )

    def set_up(self, job: Job, resources: dict[str, Resource], template: Template, scores: dict[str, float]) -> None:
        self._template, self._fast = template, self.mode == "fast"
        self._rule = Rule(scores, "" if self._fast else self.marker)
        self._judge = _shared_judge(job, resources, self.judge)
        self._seed = job.config.run.seed
        self._more_tokens = len(self.reply_slots) * job.config.rollout.max_tokens
        if self._fast:
            self._judge.will_weigh(self._rule.words)
            self._more_tokens += 1
        else:
            self._judge.will_generate()
            self._more_tokens += self._judge.settings.sampling.max_new_tokens

    def check_case(self, row: Row, case: Case) -> None:
        """With no replies in it yet."""
        (chat,) = self.chats(row, [dict.fromkeys(self.reply_slots, "") | dict(case)])
        try:
            self._judge.check_room(chat, self._more_tokens)
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from error

    def chats(self, row: Row, cases: Sequence[Case]) -> list[Chat]:
        values = self._template.values_of(row)

        def prompt(case: Case) -> str:
            replies = {slot: fenced(slot, self._rule.defused(case[slot])) for slot in self.reply_slots}
            return f"{self._template.fill({**values, **case, **replies}).rstrip()}\n{self._rule.instruction}"

        return [[{"role": "user", "content": prompt(case)}] for case in cases]

    def ask(self, row: Row, cases: Sequence[Case], step: int) -> list[float | NoVerdict]:
        """Each case's score. Equal cases are asked once, so that equal replies get equal rewards."""
        keys = [tuple(case.items()) for case in cases]
        distinct = dict(zip(keys, cases, strict=True))
        scores = dict(zip(distinct, self._scores(self.chats(row, list(distinct.values())), step), strict=True))
        return [scores[key] for key in keys]

    def _scores(self, chats: list[Chat], step: int) -> list[float | NoVerdict]:
        judge, rule = self._judge, self._rule
        if self._fast:
            weighed = judge.weigh(chats, rule.words)
            return [p if isinstance(p, NoVerdict) else rule.expected(p, self.min_probability) for p in weighed]
        seed = int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0])
        answers = judge.generate(chats, judge.settings.sampling, seed)
        return [answer if isinstance(answer, NoVerdict) else rule.read(answer) for answer in answers]


def _shared_judge(job: Job, resources: dict[str, Resource], name: str | None) -> Judge:
    judges = read_judges(job)
    if (name := name or default_name(judges)) is None:
        raise UserError(f"there are several judges, so set `judge` to one of: {', '.join(judges)}.")
    if name not in judges:
        raise UserError(f"there is no judge named {name!r}. {suggest(name, judges)}")
    if (key := f"judges.{name}") not in resources:
        resources[key] = build_judge(job, name, judges[name])
    return cast(Judge, resources[key])
