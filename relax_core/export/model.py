"""Hands the bridge the trained weights, one at a time, in the precision that an export has."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from relax_core.export.gathering import write_on_first_rank
from relax_core.interfaces.bridge import Model
from relax_core.job import Job

log = logging.getLogger(__name__)

# The error of rounding merged weights, as a share of the adapters' update, that deserves a warning.
NOTABLE_ERROR = 0.1


def dtypes_of(model: Model) -> dict[str, torch.dtype]:
    return {name: weight.dtype for name, weight in model.network.named_parameters()}


def write_model(
    job: Job,
    model: Model,
    folder: Path,
    base_dtypes: Mapping[str, torch.dtype],
    untrained: Collection[str],
    exact: Callable[[str], Tensor],
    merged: Callable[[str, Tensor], Tensor],
) -> None:
    """Every rank calls this.

    `exact` gives all of a weight, from its master if it has one. `merged` adds its adapter, or returns it as it is.
    """
    squared_update = squared_error = 0.0

    def saved(name: str) -> Tensor:
        nonlocal squared_update, squared_error
        weight = exact(name)
        trained = merged(name, weight)
        rounded = trained.to(torch.promote_types(base_dtypes[name], job.dtype))
        if trained is not weight:
            squared_update += (trained - weight).norm().item() ** 2
            squared_error += (trained - rounded).norm().item() ** 2
        return rounded

    write_on_first_rank(job.ranks, base_dtypes, saved, partial(model.save, folder=folder, untrained=untrained))
    error = math.sqrt(squared_error / (squared_update or 1))
    if error > NOTABLE_ERROR and job.ranks.is_first:
        log.warning(
            f"Rounding the merged weights made an error of {error:.0%} of what the adapters learned. "
            "`relax export` keeps all of it with --adapter or --float32."
        )
