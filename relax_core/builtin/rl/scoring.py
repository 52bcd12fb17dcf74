"""Scores replies in worker processes, beside sampling. A worker that passes the time limit is killed."""

import dataclasses
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from pebble import ProcessExpired, ProcessPool

from relax_core import RunError
from relax_core.builtin.rl import reward_worker
from relax_core.builtin.rl.reward_parts import RewardParts
from relax_core.builtin.rl.reward_worker import PartScore
from relax_core.errors import describe
from relax_core.interfaces.reward import Reply
from relax_core.trajectory import Verdict

MAX_DEFAULT_WORKERS = 8


class Scoring:
    def __init__(self, parts: RewardParts) -> None:
        self._parts = parts
        # Workers get each reward's options, not the object: what `load` built may not pickle.
        recipes = {
            key: (type(reward), {field.name: getattr(reward, field.name) for field in dataclasses.fields(reward)})
            for key, reward in parts.rewards.items()
        }
        self._pool = ProcessPool(
            parts.settings.workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS),
            initializer=reward_worker.start,
            initargs=(recipes,),
            context=multiprocessing.get_context("spawn"),  # type: ignore[arg-type]
        )
        self._pool.schedule(int)  # The workers start now, while the models load.

    def submit(self, replies: Sequence[Reply]) -> Callable[[], list[Verdict]]:
        """Start on the replies to one row. The function returned waits for their verdicts."""
        calls: dict[str, list[tuple[Future[list[PartScore]], int]]] = {}
        for key in self._parts.of(replies[0].row):
            batches = [replies] if self._parts.rewards[key].batched else [[reply] for reply in replies]
            calls[key] = [(self._schedule(key, batch), len(batch)) for batch in batches]

        def verdicts() -> list[Verdict]:
            scores = [[score for call in calls[key] for score in self._result(*call)] for key in calls]
            return [self._verdict(dict(zip(calls, of_reply, strict=True))) for of_reply in zip(*scores, strict=True)]

        return verdicts

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()

    def _schedule(self, key: str, replies: Sequence[Reply]) -> Future[list[PartScore]]:
        if not self._pool.active:
            raise RunError(
                "The reward workers do not start. A script that calls Relax must do so under "
                '`if __name__ == "__main__":`, and a reward must load in a new process.'
            )
        return self._pool.schedule(reward_worker.score, (key, replies), timeout=self._parts.settings.timeout)

    def _result(self, future: Future[list[PartScore]], count: int) -> list[PartScore]:
        try:
            return future.result()
        except TimeoutError:
            reason = f"no answer within reward.timeout={self._parts.settings.timeout:g} seconds"
        except ProcessExpired as error:
            reason = f"its process died with code {error.exitcode}"
        except Exception as error:
            reason = describe(error)
        return [PartScore(error=reason)] * count

    def _verdict(self, scores: dict[str, PartScore]) -> Verdict:
        for key, score in scores.items():
            if score.error:
                return Verdict(error=f"{key}: {score.error}")
        parts = {key: score.value for key, score in scores.items() if score.value is not None}
        if not parts:
            return Verdict(error=f"{', '.join(scores)}: it gave None")
        details = {f"{key}/{name}": value for key, score in scores.items() for name, value in score.details.items()}
        return Verdict(sum(self._parts.weights[key] * value for key, value in parts.items()), parts, details)
