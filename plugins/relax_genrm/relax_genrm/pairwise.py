"""Ranks the replies of a group by comparing them in pairs, each in both orders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from relax_core import UserError, option
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Resource, Score
from relax_core.job import Job
from relax_genrm.judge import NoVerdict
from relax_genrm.prompts import Template
from relax_genrm.reward import Judged

COMPARISON = (
    "Compare two responses to this request.\n\n<request>\n{prompt}\n</request>\n\n{response_a}\n\n{response_b}\n\n"
    "Which response is better?"
)
TIE = 0.5


@dataclass
class Pairwise(Judged):
    reply_slots = ("response_a", "response_b")

    neighbours: int | None = option(
        None, "Compare a reply with only so many on each side, in a ring. Default: with all.", at_least=1
    )
    baseline_key: str | None = option(None, "A column with a fixed reply, which every reply is also compared with.")

    def prepare(self, job: Job, resources: dict[str, Resource]) -> None:
        self.set_up(job, resources, Template(self.template or COMPARISON, self.reply_slots), {"A": 1.0, "B": 0.0})

    def check(self, row: Row) -> None:
        self.check_case(row, {"response_b": "".join(self._baseline(row))})

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        row, size = replies[0].row, len(replies)
        texts = [*(reply.text for reply in replies), *self._baseline(row)]
        reach = self.neighbours or size
        pairs = [
            (a, b) for a, b in combinations(range(len(texts)), 2) if b == size or min(b - a, size + a - b) <= reach
        ]
        cases = [{"response_a": texts[a], "response_b": texts[b]} for pair in pairs for a, b in (pair, pair[::-1])]
        scores = self.ask(row, cases, replies[0].step)

        wins: list[dict[int, float]] = [{} for _ in texts]
        failures: dict[int, NoVerdict] = {}
        for (a, b), as_first, as_second in zip(pairs, scores[::2], scores[1::2], strict=True):
            # One order alone would carry the judge's taste for a position.
            if isinstance(as_first, NoVerdict):
                failures[a] = failures[b] = as_first
            elif isinstance(as_second, NoVerdict):
                failures[a] = failures[b] = as_second
            else:
                wins[a][b], wins[b][a] = TIE + (as_first - as_second) / 2, TIE + (as_second - as_first) / 2
        return [_win_rate(wins[index], size) if wins[index] else failures.get(index, TIE) for index in range(size)]

    def _baseline(self, row: Row) -> list[str]:
        if not self.baseline_key:
            return []
        if not isinstance(text := row.metadata.get(self.baseline_key), str):
            raise UserError(f"{row.place} has no text in {self.baseline_key}, which baseline_key names.")
        return [text]


def _win_rate(wins: dict[int, float], baseline: int) -> Score:
    return {"score": fmean(wins.values())} | ({"baseline": wins[baseline]} if baseline in wins else {})
