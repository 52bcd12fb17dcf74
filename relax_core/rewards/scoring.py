"""Scores replies beside sampling, in worker processes or with served models, and adds up the parts of their rewards."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from relax_core import RunError
from relax_core.interfaces.reward import ModelReward, Reply, Resource
from relax_core.rewards.parts import RewardParts
from relax_core.rewards.pool import RewardPool
from relax_core.rewards.worker import PartScore, score_with
from relax_core.trajectory import Verdict

# For each part that asks a model: the groups that may wait for it at once.
OPEN_GROUPS = 256


class Scoring:
    def __init__(self, parts: RewardParts, others: Iterable[Resource] = ()) -> None:
        """`others` run for as long as the rewards do."""
        self._parts = parts
        asking = [key for key, reward in parts.rewards.items() if isinstance(reward, ModelReward)]
        # Each has its own, so that a model that is down holds no other up.
        self._threads = {key: ThreadPoolExecutor(OPEN_GROUPS, "reward") for key in asking}
        with ExitStack() as stack:
            for threads in self._threads.values():
                stack.callback(threads.shutdown, cancel_futures=True)
            if parts.recipes:  # The workers start while the models load.
                self._pool = stack.enter_context(closing(RewardPool(parts.recipes, parts.settings.workers)))
            for resource in [*parts.resources.values(), *others]:
                stack.enter_context(resource.started())
            self._running = stack.pop_all()

    def submit(self, replies: Sequence[Reply]) -> Callable[[], list[Verdict]]:
        """Start on the replies to one row. The function returned waits for their verdicts."""
        calls = {key: self._calls(key, replies) for key in self._parts.of(replies[0].row)}

        def verdicts() -> list[Verdict]:
            scores = {key: [score for call in calls[key] for score in call.result()] for key in calls}
            return [self._verdict({key: scores[key][index] for key in calls}) for index in range(len(replies))]

        return verdicts

    def only_penalties(self, verdict: Verdict) -> bool:
        return self._parts.only_penalties(verdict.parts)

    def close(self) -> None:
        self._running.close()

    def _calls(self, key: str, replies: Sequence[Reply]) -> list[Future[list[PartScore]]]:
        reward = self._parts.rewards[key]
        if threads := self._threads.get(key):
            return [threads.submit(score_with, reward, replies, fatal=(RunError,))]
        batches = [replies] if reward.batched else [[reply] for reply in replies]
        return [self._pool.submit(key, batch, reward.limits.seconds) for batch in batches]

    def _verdict(self, scores: dict[str, PartScore]) -> Verdict:
        for key, score in scores.items():
            if score.error:
                return Verdict(error=f"{key}: {score.error}")
        parts = {key: score.value for key, score in scores.items() if score.value is not None}
        skipped = [key for key in scores if key not in parts]
        if skipped and self._parts.only_penalties(parts):
            return Verdict(error=f"{', '.join(skipped)}: it gave None")
        total = sum(self._parts.weights[key] * value for key, value in parts.items())
        if not math.isfinite(total):
            return Verdict(error=f"the weighted sum of {', '.join(parts)} is not finite")
        details = {f"{key}/{name}": value for key, score in scores.items() for name, value in score.details.items()}
        return Verdict(float(total), parts, details)
