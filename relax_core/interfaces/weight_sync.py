"""Weight-sync strategies: how the trainer's weights reach the engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relax_core.interfaces.engine import Engine, EngineFactory

if TYPE_CHECKING:
    from torch import Tensor

    from relax_core.interfaces.backend import Learner


@dataclass
class WeightSync(ABC):
    def check(self, engines: EngineFactory) -> None:  # noqa: B027
        """Before any weights load: raise UserError if it cannot reach these engines."""

    def source(self, backend: Learner) -> Iterable[tuple[str, Tensor]]:
        """What `push` gets."""
        return backend.weights()

    @abstractmethod
    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        """Make the paused engine serve `weights` as `version`.

        Every rank calls this and must read `weights` to the end, since ranks gather each tensor together.
        """
