"""Decides which prompts are sampled when: ahead of training by the staleness, and again for filtered groups."""

from collections import deque
from collections.abc import Iterator

from relax_core.builtin.rl.groups import Group, GroupSampler, Sampling
from relax_core.data.order import RowOrder
from relax_core.data.prompts import Prompt
from relax_core.interfaces.filter import GroupFilter
from relax_core.job import Job

TRAINING_STREAM = 0


class Rollouts:
    def __init__(self, job: Job, sampler: GroupSampler, order: RowOrder[Prompt]) -> None:
        self._job, self._sampler, self._order = job, sampler, order
        self._config = job.config.rollout
        self._ahead: deque[Iterator[Group]] = deque()

    def for_step(self, step: int) -> Iterator[Group]:
        """This rank's groups, as they finish.

        Step s + staleness starts only now, on the weights that step s trains from, so no token can be older.
        """
        last = min(step + self._config.staleness, self._job.config.steps)
        while (upcoming := step + len(self._ahead)) <= last:
            self._ahead.append(self._submit(upcoming))
        return self._ahead.popleft()

    def refilled(self, groups: list[Group], keep: GroupFilter, step: int) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and all that were sampled. A step runs short rather than refill for ever."""
        wanted, sampled = self._config.prompts_per_step, list(groups)
        for refills_left in reversed(range(self._config.max_refills + 1)):
            passed = [group.visit for group in sampled if group.scored and keep.keeps(group.scored)]
            chosen = sorted(self._job.ranks.gather(passed))[:wanted]
            if len(chosen) == wanted or not refills_left:
                break
            sampled += self._submit(step)
        return [group for group in sampled if group.visit in chosen], sampled

    def _submit(self, step: int) -> Iterator[Group]:
        config = self._config
        visits = self._job.ranks.share(self._order.take(config.prompts_per_step))
        sampling = Sampling(TRAINING_STREAM, config.group_size, config.temperature, config.top_p)
        return self._sampler.submit(visits, sampling, step)
