"""Which weights a version has, and a copy of one in host memory."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from relax_core.builtin.sglang.delivery import Weights
from relax_core.interfaces.bridge import LanguageModel
from relax_core.job import Job


class Layout:
    def __init__(self, job: Job) -> None:
        self._job, self.dtype = job, job.dtype
        self.dtype_name = str(job.dtype).removeprefix("torch.")

    @cached_property
    def model(self) -> LanguageModel:
        """For its names and shapes, and to write checkpoints. An outline may have towers that the trainer has not."""
        job = self._job
        return (None if job.model.media else job.bridge.outline(job.model_path)) or job.load_model()

    def base_weights(self) -> Weights:
        return self._job.load_model().network.named_parameters()

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.model.network.parameters())

    def checked(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """`weights`, if they are the model's and all of them. SGLang would report success either way."""
        missing = dict(self.model.network.named_parameters())
        for name, weight in weights:
            if (known := missing.pop(name, None)) is None or known.shape != weight.shape:
                raise ValueError(f"The engine's model has no weight {name} of shape {tuple(weight.shape)}.")
            yield name, weight
        if missing:
            raise ValueError(f"The update lacks {len(missing)} weights, such as {next(iter(missing))}.")

    def stored(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Checked, and under the checkpoint's names: SGLang is known to load those, and skips others without a word."""
        return self.model.as_stored((name, weight.detach().to(self.dtype)) for name, weight in self.checked(weights))


class Snapshot:
    """Each version overwrites the last. A weight gets its place in `flat` when it is first seen."""

    def __init__(self, flat: Tensor) -> None:
        self._free, self.weights = flat, dict[str, Tensor]()

    @classmethod
    def private(cls, layout: Layout) -> "Snapshot":
        return cls(torch.empty(layout.size, dtype=layout.dtype))

    def keep(self, name: str, weight: Tensor) -> None:
        if name not in self.weights:
            place, self._free = self._free.tensor_split([weight.numel()])
            self.weights[name] = place.view(weight.shape)
        self.weights[name].copy_(weight)
