"""Rewards. They run in worker processes, which import this module and not torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from relax_core.data.rows import Row

if TYPE_CHECKING:
    from PIL.Image import Image

    from relax_core.job import Job

# A number; a mapping with the number under "score" and others to log; None where the reward does not apply;
# or the exception that failed this reply alone.
Score = float | Mapping[str, Any] | None | Exception


@dataclass(frozen=True)
class Reply:
    row: Row
    text: str
    ids: list[int]
    truncated: bool
    max_tokens: int
    step: int
    image: "Image | None" = None  # from a task that makes images, whose replies have no text


@dataclass(frozen=True)
class Limits:
    """What the run allows."""

    seconds: float = 120.0  # for one call of `score`, after which its process is killed
    steps: int = 1


@dataclass
class Reward(ABC):
    """An exception, a NaN or a timeout is a failure: the reply is left out and counted."""

    default_timeout: ClassVar[float] = Limits.seconds
    # A penalty adjusts other parts. A reply that they do not score is left out, not given the penalty alone.
    is_penalty: ClassVar[bool] = False
    # What it can score, among the values of `Task.makes`.
    reads: ClassVar[tuple[str, ...]] = ("text",)

    # Set before `load`. They have no annotations, which would make them options.
    limits = Limits()
    task_makes = "text"

    @property
    def batched(self) -> bool:
        """True to get a whole group in each call. Otherwise replies come one at a time, each with its own limit."""
        return False

    def load(self) -> None:  # noqa: B027
        """Import what scoring needs. Called once in the trainer and in each worker, outside the time limit."""

    def check(self, row: Row) -> None:  # noqa: B027
        """Raise `UserError` if replies to this row cannot be scored. Called before any model loads."""

    @abstractmethod
    def score(self, replies: Sequence[Reply]) -> Sequence[Score]: ...


class Resource(Protocol):
    def started(self) -> AbstractContextManager[object]: ...


@dataclass
class ModelReward(Reward):
    """A reward that asks a model which the run serves. It gets whole groups, on threads of the trainer's process.

    It has no time limit, since a server may take minutes to come back. A `RunError` from `score` stops the run.
    """

    @abstractmethod
    def prepare(self, job: "Job", resources: dict[str, Resource]) -> None:
        """Called in place of `load`. All parts share `resources`, and the run starts each before the policy."""
