"""Sequence classification: one class, several, or numbers, read from the last token."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from relax_core import UserError, option
from relax_core.builtin.supervised.encoding import Encoder, existing_classes
from relax_core.builtin.supervised.labels import PROBLEMS, Problem, Regression, as_number, class_name, problem_of
from relax_core.builtin.supervised.splits import Address, Splits
from relax_core.builtin.supervised.task import Outputs, SupervisedTask
from relax_core.config import DataConfig
from relax_core.data.examples import Example, read_labelled
from relax_core.data.record import decoded
from relax_core.data.tables import Record
from relax_core.interfaces.bridge import Classes
from relax_core.job import Job
from relax_core.modeling.heads import Head
from relax_core.samples import Batch, Sample

MAX_CLASSES = 100_000
# As pandas writes a list of names, or a NumPy array, into a CSV.
PYTHON_LIST = re.compile(r"""\s*\[\s*('.*['"]|[-\d.]+(\s+[-\d.]+)+)\s*\]\s*""", re.DOTALL)


@dataclass
class Classification(SupervisedTask):
    problem: str | None = option(None, "The kind of label. Default: what the labels suggest.", choices=PROBLEMS)
    classes: list[str] = option([], "The classes' names, in order. Default: the model's, else the data's, sorted.")

    def read(self, record: Record, data: DataConfig) -> Example:
        example = read_labelled(record, data)
        if isinstance(example.label, str) and PYTHON_LIST.fullmatch(example.label):
            raise record.error("its label looks like a list but is not valid JSON. Write it with json.dumps.")
        return replace(example, label=decoded(example.label))

    def survey(self, splits: Splits, job: Job) -> list[str]:
        """Reads every label, unless the problem and the classes are both known."""
        if head := existing_classes(job.model):
            self._follow(head)
        known = self.problem and self.classes
        taught, others = ([], []) if known else map(partial(self._distinct, splits), splits.taught_and_not())
        self.problem = self.problem or problem_of([example.label for example in taught + others])
        kind = PROBLEMS[self.problem]
        if head and kind.name != head.problem:
            raise UserError(f"The labels are read as {self.problem}, but the model's head is for {head.problem}.")
        self.classes = list(map(class_name, self.classes)) or _classes(kind, taught, others)
        if len(set(self.classes)) < len(self.classes):
            raise UserError("task.classes names a class twice.")
        if kind is not Regression and not 1 < len(self.classes) <= MAX_CLASSES:
            raise UserError(f"A classifier needs 2 to {MAX_CLASSES} classes, and the labels have {len(self.classes)}.")
        self._problem = kind(self.classes)
        # The run's config must name them, since the model's scores mean nothing in another order.
        job.config.task |= {"problem": self.problem, "classes": self.classes}
        names = "" if kind is Regression else f": {', '.join(self.classes):.200}"
        return [f"task.problem is {self.problem}, with {len(self.classes)} outputs{names}"]

    def _follow(self, head: Classes) -> None:
        """A model that is a classifier already says what its scores mean. The config may only rename them."""
        own = list(map(class_name, head.names))
        self.classes = list(map(class_name, self.classes)) or own
        moved = set(own).intersection(name for name, old in zip(self.classes, own, strict=False) if name != old)
        if moved or len(self.classes) != len(own):
            raise UserError(f"task.classes does not fit the model, whose classes are, in order: {', '.join(own):.200}")
        fitting = [key for key, kind in PROBLEMS.items() if kind.name == head.problem]
        self.problem = self.problem or (fitting[0] if len(fitting) == 1 else None)

    def _distinct(self, splits: Splits, addresses: Iterable[Address]) -> list[Example]:
        """The first row with each label, without its text."""
        labels: dict[str, Example] = {}
        for row in splits.stream(addresses):
            example = self.read(*row)
            labels.setdefault(repr(example.label), replace(example, conversations=()))
            if len(labels) > MAX_CLASSES:
                break
        return list(labels.values())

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


def _classes(kind: type[Problem], taught: list[Example], others: list[Example]) -> list[str]:
    """A class that only eval.path has is most often another spelling, and could never be learnt."""

    def classes_in(example: Example) -> list[str]:
        try:
            return kind.classes_in(example.label)
        except UserError as error:
            raise UserError(f"{example.place}: {error}") from error

    names = {name for example in taught or others for name in classes_in(example)}
    for example in others if len(taught) <= MAX_CLASSES else ():
        if not names.issuperset(classes_in(example)):
            raise UserError(
                f"{example.place}: its label {example.label!r:.80} does not occur in the training data, which has "
                f"{', '.join(sorted(names)):.200}. Correct it, or list the classes in task.classes."
            )
    return sorted(names, key=lambda name: (as_number(name) or 0, name))
