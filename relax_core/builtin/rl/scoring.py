"""Scores replies in worker processes, beside sampling, and adds up the parts of their rewards."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from relax_core.builtin.rl.reward_parts import RewardParts
from relax_core.builtin.rl.reward_pool import RewardPool
from relax_core.builtin.rl.reward_worker import PartScore
from relax_core.interfaces.reward import Reply
from relax_core.trajectory import Verdict


class Scoring:
    def __init__(self, parts: RewardParts) -> None:
        self._parts = parts
        self._pool = RewardPool(parts.recipes, parts.settings.workers)  # The workers start while the models load.

    def submit(self, replies: Sequence[Reply]) -> Callable[[], list[Verdict]]:
        """Start on the replies to one row. The function returned waits for their verdicts."""
        calls: dict[str, list[Future[list[PartScore]]]] = {}
        for key in self._parts.of(replies[0].row):
            reward = self._parts.rewards[key]
            batches = [replies] if reward.batched else [[reply] for reply in replies]
            calls[key] = [self._pool.submit(key, batch, reward.limits.seconds) for batch in batches]

        def verdicts() -> list[Verdict]:
            scores = [[score for call in calls[key] for score in call.result()] for key in calls]
            return [self._verdict(dict(zip(calls, of_reply, strict=True))) for of_reply in zip(*scores, strict=True)]

        return verdicts

    def close(self) -> None:
        self._pool.close()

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
        return Verdict(total, parts, details)
