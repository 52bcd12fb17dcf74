"""What runs in a scoring process. It imports little, so that a killed worker is soon replaced."""

import math
import multiprocessing
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from relax_core.errors import describe
from relax_core.interfaces.reward import Reply, Reward

_rewards: dict[str, Reward] = {}


@dataclass(frozen=True)
class PartScore:
    """With neither a value nor an error, the part does not apply to the reply."""

    value: float | None = None
    details: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def start(rewards: Mapping[str, tuple[type[Reward], dict[str, Any]]]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for key, (cls, options) in rewards.items():
        _rewards[key] = cls(**options)
        _rewards[key].load()


def score(key: str, replies: Sequence[Reply]) -> list[PartScore]:
    try:
        scores = list(_rewards[key].score(replies))
        if len(scores) != len(replies):
            raise ValueError(f"{len(scores)} scores came back for {len(replies)} replies")
    except (Exception, SystemExit) as error:
        return [PartScore(error=describe(error))] * len(replies)
    return [_checked(score) for score in scores]


def _checked(score: Any) -> PartScore:
    if isinstance(score, Exception):
        return PartScore(error=describe(score))
    named = score if isinstance(score, Mapping) else {"score": score}
    if "score" in named and named["score"] is None:
        return PartScore()
    numbers = {str(name): number for name, value in named.items() if (number := _finite(value)) is not None}
    if "score" not in numbers:
        return PartScore(error=f'it gave {score!r:.80}, not a finite number or a dict with one under "score"')
    return PartScore(numbers.pop("score"), numbers)


def _finite(value: Any) -> float | None:
    if isinstance(value, Real) or (hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0):
        return float(value) if math.isfinite(value) else None
    return None


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
