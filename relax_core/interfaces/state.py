"""What a checkpoint takes from a trainer, and how it is handed back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

# Of the backend whose weights a run exports.
MODEL_PART = "model"


@dataclass
class State:
    """All that the config and the number of the step do not decide.

    `tensors` has the state of each part, such as a backend. `values` is JSON, and the same on every rank.
    """

    tensors: dict[str, dict[str, Tensor]]
    values: dict[str, Any] = field(default_factory=dict)


class SavedState(Protocol):
    @property
    def values(self) -> dict[str, Any]: ...

    def read(self, part: str, tensors: Mapping[str, Tensor]) -> None:
        """Fill the tensors in place, however they were sharded when saved. Every rank calls this."""
