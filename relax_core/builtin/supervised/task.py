"""What every supervised task has. A task says how a row becomes samples, and what their loss is."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from relax_core import option
from relax_core.builtin.supervised.encoding import Encoder
from relax_core.builtin.supervised.generation import ReplyWriter
from relax_core.builtin.supervised.splits import Splits
from relax_core.builtin.supervised.trainer import SupervisedTrainer
from relax_core.config import DataConfig
from relax_core.data.examples import Example
from relax_core.data.tables import Record
from relax_core.interfaces.task import Preview, Report, Task, Trainer
from relax_core.job import Job
from relax_core.modeling.heads import Head
from relax_core.samples import Batch, Sample

Outputs = dict[str, Tensor]


@dataclass
class SupervisedTask(Task):
    batch_size: int = option(32, "Rows in a step, over all ranks.", at_least=1)
    max_tokens: int | None = option(None, "Longer rows are left out and counted. Default: the context.", at_least=2)
    workers: int | None = option(None, "Data processes for each rank. Default: up to 4 on GPU, 0 on CPU.", at_least=0)

    default_lr: ClassVar[float] = 2e-5
    needs_reference: ClassVar[bool] = False
    counts_tokens: ClassVar[bool] = False  # True if the loss is a mean over the trained tokens' log-probs.

    @abstractmethod
    def read(self, record: Record, data: DataConfig) -> Example:
        """Recognise the row's layout."""

    @abstractmethod
    def samples(self, example: Example, encoder: Encoder) -> list[Sample]:
        """They stay together and in order, in one micro-batch."""

    @abstractmethod
    def head(self, encoder: Encoder) -> Head: ...

    @abstractmethod
    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """The micro-batch's "loss" and other metrics. Each is added up over the step, and divided by "count"."""

    @abstractmethod
    def predictions(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        """What an evaluation writes for each sample."""

    def survey(self, splits: Splits, job: Job) -> list[str]:
        """Learn from the data what the task must know before it starts, and say it in lines for the user."""
        return []

    def reply_writer(self, job: Job) -> ReplyWriter | None:
        """For a task whose evaluation also generates text."""
        return None

    def shorten(self, samples: list[Sample], limit: int) -> list[Sample]:
        """What is trained of a row that is too long."""
        return []

    def derived(self, metrics: dict[str, float]) -> dict[str, float]:
        """Metrics that follow from the means."""
        return {}

    def prepare(self, job: Job) -> Trainer:
        return SupervisedTrainer(self, job)

    def check(self, job: Job) -> Trainer:
        return SupervisedTrainer(self, job, reads_all=True)

    def evaluate(self, job: Job) -> Report:
        trainer = SupervisedTrainer(self, job, training=False)
        with trainer.started():
            return trainer.evaluate()

    def preview(self, job: Job) -> Iterator[Preview]:
        return SupervisedTrainer.preview(self, job)
