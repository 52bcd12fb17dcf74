"""Exports a model whose weights are known by their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from relax_core.export.model import dtypes_of, write_model
from relax_core.interfaces.bridge import Model
from relax_core.job import Job

if TYPE_CHECKING:
    from relax_fsdp.lora import Adapters

__all__ = ["Export", "dtypes_of"]


class Export:
    def __init__(
        self,
        job: Job,
        model: Model,
        adapters: Adapters | None,
        base_dtypes: Mapping[str, torch.dtype],
        exact: Callable[[Tensor], Tensor],
    ) -> None:
        """`exact` gives all of a parameter, from its master if it has one. Every rank makes the same calls."""
        self._job, self._model, self._adapters, self._exact = job, model, adapters, exact
        self._dtypes = base_dtypes
        self._weights = adapters.base_weights() if adapters else dict(model.network.named_parameters())

    def write_model(self, folder: Path) -> None:
        frozen = {name for name, weight in self._weights.items() if not weight.requires_grad}
        untrained = {name for name in frozen if not (self._adapters and self._adapters.adapts(name))}
        dtypes = {name: self._dtypes[name] for name in self._weights}
        write_model(self._job, self._model, folder, dtypes, untrained, self._named, self._merged)

    def write_adapter(self, folder: Path) -> None:
        if self._adapters:
            tensors = self._adapters.tensors(self._exact)
            if self._job.ranks.is_first:
                self._adapters.save(tensors, folder)

    def _named(self, name: str) -> Tensor:
        return self._exact(self._weights[name])

    def _merged(self, name: str, weight: Tensor) -> Tensor:
        adapters = self._adapters
        return adapters.added_to(weight, name, self._exact) if adapters and adapters.adapts(name) else weight
