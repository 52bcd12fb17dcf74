"""Sequence classification: one class, several, or numbers, read from the last token."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from relax_core import UserError, option
from relax_core.builtin.supervised.encoding import Encoder
from relax_core.builtin.supervised.labels import PROBLEMS, Regression, as_number, class_name, problem_of
from relax_core.builtin.supervised.splits import Splits
from relax_core.builtin.supervised.task import Outputs, SupervisedTask
from relax_core.config import DataConfig
from relax_core.data.examples import Example, read_labelled
from relax_core.data.record import decoded
from relax_core.data.tables import Record
from relax_core.job import Job
from relax_core.modeling.heads import Head
from relax_core.samples import Batch, Sample

MAX_CLASSES = 100_000


@dataclass
class Classification(SupervisedTask):
    problem: str | None = option(None, "The kind of label. Default: what the labels suggest.", choices=PROBLEMS)
    classes: list[str] = option([], "The classes' names, in order. Default: those in the data, sorted.")

    def read(self, record: Record, data: DataConfig) -> Example:
        example = read_labelled(record, data)
        return replace(example, label=decoded(example.label))

    def survey(self, splits: Splits, job: Job) -> list[str]:
        """Reads every label, unless the config names both the problem and the classes."""
        labels: dict[str, Example] = {}
        if not (self.problem and self.classes):
            for row in splits.stream(splits.all()):
                example = self.read(*row)
                labels.setdefault(repr(example.label), replace(example, conversations=()))
                if len(labels) > MAX_CLASSES:
                    break
        self.problem = self.problem or problem_of([example.label for example in labels.values()])
        kind = PROBLEMS[self.problem]
        self.classes = list(map(class_name, self.classes)) or _classes(kind.classes_in, list(labels.values()))
        if len(set(self.classes)) < len(self.classes):
            raise UserError("task.classes names a class twice.")
        if kind is not Regression and not 1 < len(self.classes) <= MAX_CLASSES:
            raise UserError(f"A classifier needs 2 to {MAX_CLASSES} classes, and the labels have {len(self.classes)}.")
        self._problem = kind(self.classes)
        # The run's config must name them, since the model's scores mean nothing in another order.
        job.config.task |= {"problem": self.problem, "classes": self.classes}
        names = "" if kind is Regression else f": {', '.join(self.classes):.200}"
        return [f"task.problem is {self.problem}, with {len(self.classes)} outputs{names}"]

    def samples(self, example: Example, encoder: Encoder) -> list[Sample]:
        target = self._problem.target(example.label)
        return [replace(encoder.whole(example.conversations[0]), signals={"target": target[None]})]

    def head(self, encoder: Encoder) -> Head:
        return encoder.class_head(self.classes, self._problem.name)

    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        terms = self._problem.terms(outputs["scores"][:, 0], batch.signals["target"][:, 0])
        return {name: values.sum() for name, values in terms.items()} | {"count": batch.mask.sum()}

    def predictions(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        rows, predict = outputs["scores"][:, 0].tolist(), self._problem.prediction
        return [
            {"prediction": predict(scores), "label": predict(sample.signals["target"][0].tolist()), "scores": scores}
            for scores, sample in zip(rows, batch.samples, strict=True)
        ]


def _classes(classes_in: Any, examples: list[Example]) -> list[str]:
    names = set()
    for example in examples:
        try:
            names.update(classes_in(example.label))
        except UserError as error:
            raise UserError(f"{example.place}: {error}") from error
    return sorted(names, key=lambda name: (as_number(name) or 0, name))
