"""Training backends: a model, its gradient and its optimizer, over any number of ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from relax_core.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from relax_core.interfaces.bridge import LanguageModel, Model
    from relax_core.job import Job
    from relax_core.modeling.heads import Head
    from relax_core.modeling.packing import MicroBatch, Packing  # noqa: F401
    from relax_core.samples import Batch, Sample

ADAPTER_FOLDER = "adapter"

# From the head's named outputs, shaped like the batch's mask, to the micro-batch's summed loss.
Objective = Callable[[dict[str, "Tensor"], "Batch"], "Tensor"]
Observer = Callable[[dict[str, "Tensor"], "Batch"], object]


class Learner[Work, Targets](ABC):
    """Every rank makes the same calls, each with its own micro-batches, or with none."""

    @abstractmethod
    def accumulate(
        self, micro_batches: Iterable[Work], objective: Callable[[dict[str, Tensor], Targets], Tensor]
    ) -> None:
        """Add the objective's gradient, summed over micro-batches and ranks. They are read lazily.

        The objective is called once for each micro-batch, though maybe on another rank than the one that gave it.
        """

    @abstractmethod
    def observe(
        self,
        micro_batches: Iterable[Work],
        observer: Callable[[dict[str, Tensor], Targets], object],
        *,
        reference: bool = True,
    ) -> None:
        """Show `observer` each micro-batch's outputs, in order, with no gradient."""

    @abstractmethod
    def finish_gradient(self, scale: float) -> float:
        """Multiply the gradient by `scale` and clip it. Return its norm before clipping."""

    @abstractmethod
    def apply_gradient(self, lr: float) -> None:
        """Update the weights and clear the gradient. A gradient that is not finite is only cleared."""

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Within this block, leave the device's memory to other processes.

        Only `weights` and `adapter` may be called. Tensors that they gave earlier stay valid.
        """
        import torch

        torch.cuda.empty_cache()
        yield

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole weight once, under the bridge's name, in compute precision, with adapters merged in."""

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        """Like `weights`, but the adapters alone, under the names that they have in a peft checkpoint."""
        raise UserError("This run's backend cannot send adapters alone.")

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The trained master weights and the optimizer's state, uncopied, under the same names at every call.

        Each is a tensor that its holders have whole, or one that torch.distributed.checkpoint knows the shards of.
        """

    @abstractmethod
    def restore(self, fill: Callable[[dict[str, Tensor]], None]) -> None:
        """Have `fill` overwrite the tensors of `state`, and renew whatever is derived from them."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write a checkpoint that the bridge loads, and any adapters in its `ADAPTER_FOLDER`.

        Trained weights are saved in compute precision, or in the base's where that holds more.
        """


class Backend(Learner["MicroBatch", "Batch"]):
    """Trains a language model."""

    packing: Packing

    def predict(self, groups: Iterable[Sequence[Sample]], output: str) -> list[NDArray[np.float32]]:
        """One of the head's outputs at each sample's trained tokens."""
        predictions: list[NDArray[np.float32]] = []

        def keep(outputs: dict[str, Tensor], batch: Batch) -> None:
            rows = outputs[output].cpu().numpy()
            predictions.extend(row[: sample.steps] for row, sample in zip(rows, batch.samples, strict=True))

        self.observe(self.packing.in_order(groups), keep, reference=False)
        return predictions


class SizedWork(Protocol):
    @property
    def tokens(self) -> int:
        """How many positions go through the blocks."""


class Workload[Work: SizedWork](ABC):
    """How to run a model that does not read token ids."""

    @abstractmethod
    def runner(self, model: Model) -> nn.Module:
        """A module that holds `model`, and maps a micro-batch to named outputs by one call of each block."""

    @abstractmethod
    def filler(self, model: Model) -> Work:
        """A small micro-batch, for a rank that has none while others do."""


class WorkloadBackend[Work](Learner[Work, Work]):
    """Trains a `Workload`. An objective gets the micro-batch itself."""

    budget: int  # the tokens that a micro-batch should have

    @abstractmethod
    def masters(self) -> dict[str, Tensor]:
        """The trained weights of `state`, uncopied."""

    @abstractmethod
    def giving(self, masters: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Within this block `weights` and `adapter` are made from this copy of `masters`, such as an average."""


@dataclass
class BackendFactory(ABC):
    def prepare(self, job: Job) -> None:  # noqa: B027
        """Before any weights load: raise UserError for what it cannot do on `job.planned_ranks` ranks."""

    @abstractmethod
    def start(self, job: Job, head: Head, *, reference: bool = False) -> Backend:
        """Load the job's model under `head`.

        With `reference`, an objective also gets each output of the starting weights, as "reference/NAME".
        """

    def start_workload[Work: SizedWork](
        self, job: Job, workload: Workload[Work], *, reference: bool = False
    ) -> WorkloadBackend[Work]:
        """The same for a model that is not a language model."""
        raise UserError(f"backend.name: {job.config.backend['name']} trains only language models.")

    def export_saved(
        self, job: Job, model: LanguageModel, read: Callable[[str], Tensor], folder: Path, *, adapter: bool
    ) -> None:
        """In one process, write what `Backend.export` would have when a checkpoint was saved: the model or its adapter.

        `model` is the base, newly loaded. `read` gives a whole float32 tensor of `Backend.state` by its name.
        """
        raise UserError("This run's backend exports only the final model.")
