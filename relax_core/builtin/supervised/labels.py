"""The kinds of label that a classifier learns. `name` is transformers' word for each."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from relax_core import UserError
from relax_core.errors import suggest


class Problem(ABC):
    name: ClassVar[str]

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = tuple(classes)
        self._indices = {name: index for index, name in enumerate(classes)}
        if all(as_number(name) is None for name in classes):
            # Datasets from the hub store the index of a class that has a name.
            self._indices |= {str(index): index for index in range(len(classes))}

    @staticmethod
    @abstractmethod
    def classes_in(label: Any) -> list[str]:
        """The classes that one label shows to exist."""

    @abstractmethod
    def target(self, label: Any) -> np.ndarray:
        """A number for each class."""

    @abstractmethod
    def terms(self, scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each row's "loss" and other metrics."""

    @abstractmethod
    def prediction(self, scores: list[float]) -> Any: ...

    def _marks(self, labels: Sequence[Any]) -> np.ndarray:
        marks = np.zeros(len(self.classes), np.float32)
        for name in map(class_name, labels):
            if name not in self._indices:
                raise UserError(f"its label {name!r:.80} is not one of task.classes. {suggest(name, self.classes)}")
            marks[self._indices[name]] = 1
        return marks


class SingleLabel(Problem):
    name = "single_label_classification"

    @staticmethod
    def classes_in(label: Any) -> list[str]:
        return [class_name(label)]

    def target(self, label: Any) -> np.ndarray:
        return self._marks([label])

    def terms(self, scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
        right = scores.argmax(-1) == targets.argmax(-1)
        return {"loss": F.cross_entropy(scores, targets, reduction="none"), "accuracy": right}

    def prediction(self, scores: list[float]) -> Any:
        return self.classes[int(np.argmax(scores))]


class MultiLabel(Problem):
    """A label lists the classes that apply."""

    name = "multi_label_classification"

    @staticmethod
    def classes_in(label: Any) -> list[str]:
        return list(map(class_name, as_list(label)))

    def target(self, label: Any) -> np.ndarray:
        return self._marks(as_list(label))

    def terms(self, scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        return {"loss": losses.mean(-1), "accuracy": ((scores > 0) == (targets > 0)).all(-1)}

    def prediction(self, scores: list[float]) -> Any:
        return [name for name, score in zip(self.classes, scores, strict=True) if score > 0]


class MultiHot(MultiLabel):
    """A label has a 0 or a 1 for each class."""

    @staticmethod
    def classes_in(label: Any) -> list[str]:
        return list(map(str, range(len(as_list(label)))))

    def target(self, label: Any) -> np.ndarray:
        marks = _numbers(label, len(self.classes))
        if marks.min() < 0 or marks.max() > 1:
            raise UserError(f"its label {label!r:.80} must have a 0 or a 1 for each class.")
        return marks


class Regression(Problem):
    name = "regression"

    @staticmethod
    def classes_in(label: Any) -> list[str]:
        return MultiHot.classes_in(label)

    def target(self, label: Any) -> np.ndarray:
        return _numbers(label, len(self.classes))

    def terms(self, scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = scores - targets
        return {"loss": errors.square().mean(-1), "absolute_error": errors.abs().mean(-1)}

    def prediction(self, scores: list[float]) -> Any:
        return scores if len(scores) > 1 else scores[0]


PROBLEMS: dict[str, type[Problem]] = {
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "multi_hot": MultiHot,
    "regression": Regression,
}


def problem_of(labels: Sequence[Any]) -> str:
    """The key in PROBLEMS that these labels suggest."""
    lists = [as_list(label) for label in labels]
    numbers = [as_number(item) for items in lists for item in items]
    fractions = sum(1 for number in numbers if number and not number.is_integer())
    # A stray "n/a" among scores is a broken row, and must not turn every score into a class.
    if fractions > numbers.count(None):
        return "regression"
    if not any(isinstance(label, list) for label in labels):
        return "single_label"
    return "multi_hot" if set(numbers) <= {0, 1} and set(map(len, lists)) == {max(2, len(lists[0]))} else "multi_label"


def class_name(label: Any) -> str:
    """The same whether the file stored a number, a truth value or their text."""
    if isinstance(label, list | dict):
        raise UserError(f"its label {label!r:.80} is not one class. Set task.problem.")
    text = str(label).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)\.0*", text)) else text


def as_list(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def as_number(label: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(label)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _numbers(label: Any, count: int) -> np.ndarray:
    numbers = [as_number(item) for item in as_list(label)]
    if None in numbers or len(numbers) != count:
        raise UserError(f"its label {label!r:.80} must be {'a number' if count == 1 else f'{count} numbers'}.")
    return np.array(numbers, np.float32)
