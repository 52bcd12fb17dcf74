from collections.abc import Iterable

from torch import Tensor

from relax_core.interfaces.engine import Engine
from relax_core.interfaces.weight_sync import WeightSync


class Colocated(WeightSync):
    """With one rank the engine reads the trainer's own tensors, and nothing is copied."""

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        engine.load_weights(weights, version, share=True)
