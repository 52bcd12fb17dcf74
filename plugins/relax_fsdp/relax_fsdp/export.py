"""Hands the bridge the trained weights, one at a time."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from relax_core.export.gathering import write_on_first_rank
from relax_core.interfaces.bridge import LanguageModel
from relax_core.job import Job

if TYPE_CHECKING:
    from relax_fsdp.lora import Adapters

log = logging.getLogger(__name__)

# The error of rounding merged weights, as a share of the adapters' update, that deserves a warning.
NOTABLE_ERROR = 0.1


def dtypes_of(model: LanguageModel) -> dict[str, torch.dtype]:
    return {name: weight.dtype for name, weight in model.network.named_parameters()}


class Export:
    def __init__(
        self,
        job: Job,
        model: LanguageModel,
        adapters: Adapters | None,
        base_dtypes: Mapping[str, torch.dtype],
        exact: Callable[[Tensor], Tensor],
    ) -> None:
        """`exact` gives all of a parameter, from its master if it has one. Every rank makes the same calls."""
        self._job, self._model, self._adapters, self._exact = job, model, adapters, exact
        self._dtypes = {name: torch.promote_types(dtype, job.dtype) for name, dtype in base_dtypes.items()}
        self._weights = adapters.base_weights() if adapters else dict(model.network.named_parameters())
        self._squared_update = self._squared_error = 0.0

    def write_model(self, folder: Path) -> None:
        frozen = {name for name, weight in self._weights.items() if not weight.requires_grad}
        untrained = {name for name in frozen if not (self._adapters and self._adapters.adapts(name))}
        save = partial(self._model.save, folder=folder, untrained=untrained)
        write_on_first_rank(self._job.ranks, self._weights, self._saved, save)
        error = math.sqrt(self._squared_error / (self._squared_update or 1))
        if error > NOTABLE_ERROR and self._job.ranks.is_first:
            log.warning(
                f"Rounding the merged weights made an error of {error:.0%} of what the adapters learned. "
                "`relax export` keeps all of it with --adapter or --float32."
            )

    def write_adapter(self, folder: Path) -> None:
        if self._adapters:
            tensors = self._adapters.tensors(self._exact)
            if self._job.ranks.is_first:
                self._adapters.save(tensors, folder)

    def _saved(self, name: str) -> Tensor:
        weight, dtype = self._exact(self._weights[name]), self._dtypes[name]
        if not (self._adapters and self._adapters.adapts(name)):
            return weight.to(dtype)
        merged = self._adapters.added_to(weight, name, self._exact)
        rounded = merged.to(dtype)
        self._squared_update += (merged - weight).norm().item() ** 2
        self._squared_error += (merged - rounded).norm().item() ** 2
        return rounded
