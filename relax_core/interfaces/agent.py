"""Agents: what plays a whole episode of many turns, in place of one reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax_core.data.rows import Row
    from relax_core.interfaces.engine import Completion, Engine
    from relax_core.job import Job
    from relax_core.samples import Sample

# The reward part that an episode's own reward becomes.
ENVIRONMENT_PART = "environment"


@dataclass(frozen=True)
class Order:
    """Asks for one episode. All its randomness must come from `seed`."""

    row: Row
    visit: int
    member: int
    seed: int
    temperature: float
    top_p: float
    training: bool


@dataclass(frozen=True)
class Episode:
    """Each sampled token is trained in one of `samples`, which have the signal "sampler_logp".

    `completion` joins those tokens, in the samples' order. Its `stop` is "length" if any limit cut the episode short.
    """

    samples: list[Sample]
    completion: Completion
    stop: str  # why it ended
    text: str = ""  # the final answer, which the config's rewards score
    text_ids: list[int] = field(default_factory=list)  # of that answer
    reward: float | None = None
    details: dict[str, float] = field(default_factory=dict)  # logged beside the reward
    error: str | None = None  # leaves it out; an episode with no samples has one
    metrics: dict[str, float] = field(default_factory=dict)  # averaged over a step
    notes: dict[str, Any] = field(default_factory=dict)  # as JSON, for rewards and estimators
    messages: list[dict[str, Any]] = field(default_factory=list)  # as JSON, for rewards and the run's records


class Player(ABC):
    @abstractmethod
    def play(self, orders: Sequence[Order]) -> list[Future[Episode]]:
        """Start and return at once. An exception in a future stops the run.

        In a deterministic job, timing must decide neither what the engine batches nor which future finishes first.
        """

    @abstractmethod
    def close(self) -> None:
        """End every episode, and all that it started."""


@dataclass
class Agent(ABC):
    @abstractmethod
    def prepare(self, job: Job, rows: Sequence[Row]) -> int:
        """Before any weights load: check the rows, and return the most tokens that a prompt and reply may take.

        Set `job.uses_media` if episodes may bring media that the rows lack.
        """

    @abstractmethod
    def start(self, job: Job, engine: Engine) -> Player: ...
