"""Samples a group of images for each prompt, and has each group scored while the next is sampled."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.rewards.scoring import Scoring
from relax_core.trajectory import Verdict
from relax_diffusion.engine import ImageEngine
from relax_diffusion.rollout import ImageRequest, Rollout


@dataclass
class Steps:
    """The trained steps of an image. Each signal has a number for each."""

    steps: int
    signals: dict[str, NDArray[np.float32]] = field(default_factory=dict)


@dataclass
class Member:
    group: int
    member: int
    verdict: Verdict
    sample: Steps

    @property
    def samples(self) -> list[Steps]:
        return [self.sample]


@dataclass(frozen=True)
class Order:
    visit: int
    row: Row
    request: ImageRequest


@dataclass(frozen=True)
class Group:
    order: Order
    rollout: Rollout
    members: list[Member]

    @property
    def scored(self) -> list[Member]:
        return [member for member in self.members if member.verdict.reward is not None]

    def record(self) -> dict[str, Any]:
        row = self.order.row
        replies = [member.verdict.record() for member in self.members]
        about = {"group": self.order.visit, "row": row.place, "source": row.source, "prompt": row.prompt}
        return about | {"label": row.label, "version": int(self.rollout.version), "replies": replies}


class GroupSampler:
    def __init__(self, engine: ImageEngine, scoring: Scoring) -> None:
        self.engine, self._scoring = engine, scoring
        self._dispatcher = ThreadPoolExecutor(1, "scoring")

    def submit(self, orders: Sequence[Order], step: int, version: int) -> list[Callable[[], Group]]:
        """Start sampling now, with the weights `version`. Each function returned waits for its group."""
        rollouts = self.engine.submit([order.request for order in orders])
        started = [
            self._dispatcher.submit(self._score, *pair, step, version) for pair in zip(orders, rollouts, strict=True)
        ]
        return [lambda future=future: future.result()() for future in started]  # type: ignore[misc]

    def close(self) -> None:
        self.engine.close()
        self._dispatcher.shutdown(cancel_futures=True)

    def _score(self, order: Order, sampled: Future[Rollout], step: int, version: int) -> Callable[[], Group]:
        rollout = sampled.result()
        rollout.check(order.request, version)
        images = map(Image.fromarray, rollout.images.numpy())
        verdicts = self._scoring.submit([Reply(order.row, "", [], False, 0, step, image) for image in images])
        steps = order.request.probes or int(rollout.valid.sum())

        def group() -> Group:
            members = [Member(order.visit, *numbered, Steps(steps)) for numbered in enumerate(verdicts())]
            return Group(order, rollout, members)

        return group
