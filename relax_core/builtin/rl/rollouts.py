"""Decides which prompts are sampled when: ahead of training by the staleness, and again for filtered groups."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from relax_core.builtin.rl.buffer import decoded, encoded
from relax_core.builtin.rl.groups import TRAINING_STREAM, Arrivals, Completions, Group, GroupSampler, Sampling
from relax_core.data.order import RowOrder
from relax_core.data.prompts import Prompt
from relax_core.interfaces.filter import GroupFilter
from relax_core.job import Job

Visits = Sequence[tuple[int, Prompt]]


class _Batch(NamedTuple):
    step: int
    visits: Visits  # of all ranks
    groups: Arrivals


class Rollouts:
    def __init__(self, job: Job, sampler: GroupSampler, order: RowOrder[Prompt]) -> None:
        self._job, self._sampler, self._order = job, sampler, order
        self._config = job.config.rollout
        self._ahead: deque[_Batch] = deque()

    def for_step(self, step: int) -> Iterator[Group]:
        """This rank's groups, as they finish.

        Step s + staleness starts only now, on the weights that step s trains from, so no token can be older.
        """
        last = min(step + self._config.staleness, self._job.config.steps)
        while (upcoming := step + len(self._ahead)) <= last:
            self._ahead.append(self._submit(upcoming, self._order.take(self._config.prompts_per_step)))
        return self._ahead.popleft().groups

    def refilled(self, groups: list[Group], keep: GroupFilter, step: int) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and all that were sampled. A step runs short rather than refill for ever."""
        wanted, sampled = self._config.prompts_per_step, list(groups)
        for refills_left in reversed(range(self._config.max_refills + 1)):
            passed = [group.visit for group in sampled if group.scored and keep.keeps(group.scored)]
            chosen = sorted(self._job.ranks.gather(passed))[:wanted]
            if len(chosen) == wanted or not refills_left:
                break
            sampled += self._submit(step, self._order.take(wanted)).groups
        return [group for group in sampled if group.visit in chosen], sampled

    def state(self) -> dict[str, Any]:
        """The place in the data, and all ranks' replies that wait for their step.

        A deterministic run has finished them all. Any other samples the unfinished ones again when it resumes.
        """
        ahead = []
        for step, visits, groups in self._ahead:
            replies = [[*key, saved] for key, done in groups.completions().items() if (saved := encoded(done))]
            place = {"step": step, "first_visit": visits[0][0], "prompts": len(visits)}
            ahead.append(place | {"requests": self._hash(visits), "replies": self._job.ranks.gather(replies)})
        return {"visited": self._order.visited, "ahead": ahead}

    def restore(self, state: dict[str, Any]) -> None:
        for batch in state["ahead"]:
            self._order.visited = batch["first_visit"]
            visits = self._order.take(batch["prompts"])
            # After an accepted change of data or settings, the saved replies may answer other prompts.
            replies = batch["replies"] if batch["requests"] == self._hash(visits) else []
            known = {(visit, member): decoded(reply) for visit, member, reply in replies}
            self._ahead.append(self._submit(batch["step"], visits, known))
        self._order.visited = state["visited"]

    def _submit(self, step: int, visits: Visits, known: Completions | None = None) -> _Batch:
        config = self._config
        sampling = Sampling(TRAINING_STREAM, config.group_size, config.temperature, config.top_p)
        return _Batch(step, visits, self._sampler.submit(self._job.ranks.share(visits), sampling, step, known))

    def _hash(self, visits: Visits) -> str:
        """Of what a batch asks of the engine."""
        config = self._config
        prompts = [xxhash.xxh3_128_hexdigest(prompt.ids.tobytes()) for _, prompt in visits]
        return xxhash.xxh3_128_hexdigest(repr([prompts, config.temperature, config.top_p, config.max_tokens]).encode())
