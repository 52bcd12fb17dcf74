"""Tasks: what one step of the loop does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from relax_core.interfaces.state import SavedState, State
    from relax_core.job import Job
    from relax_core.samples import Sample


@dataclass
class Report:
    """Metrics over all ranks, and the samples behind them as JSON objects."""

    metrics: dict[str, float] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    picture: bytes = b""  # a PNG file, which is saved beside the records


@dataclass
class Preview:
    """One row as the model gets it. A row that is left out has no samples, and a note that says why."""

    place: str
    samples: Sequence[Sample]
    note: str = ""


class Trainer(ABC):
    """A task whose config and data have been checked. Every rank makes the same calls."""

    @abstractmethod
    def summary(self) -> list[str]:
        """Lines that tell the user what will be trained on, and what was left out."""

    @abstractmethod
    def started(self) -> AbstractContextManager[None]:
        """Load the models, and release them at the end of the block."""

    @abstractmethod
    def step(self, step: int) -> Report:
        """Train step `step`, counting from 1."""

    @abstractmethod
    def evaluate(self) -> Report:
        """Measure the current weights on held-out rows. The report is empty if there are none."""

    @abstractmethod
    def state(self) -> State:
        """What a checkpoint holds, between two steps. The tensors are the live ones, which the core copies."""

    @abstractmethod
    def restore(self, saved: SavedState) -> None:
        """Take up a state that any number of ranks saved, after starting and before the first step."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the trained model."""


@dataclass
class Task(ABC):
    # What its model makes: "text" or "images".
    makes: ClassVar[str] = "text"

    @abstractmethod
    def prepare(self, job: Job) -> Trainer:
        """Check all that can be checked in seconds, without loading weights."""

    def check(self, job: Job) -> Trainer:
        """The same, however long it takes."""
        return self.prepare(job)

    @abstractmethod
    def preview(self, job: Job) -> Iterator[Preview]:
        """Every row, in the files' order."""

    @abstractmethod
    def evaluate(self, job: Job) -> Report:
        """Measure the job's model as it is, on the held-out rows or else on all rows."""
