"""Writes the trained model, from the ranks or from a checkpoint."""

from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from relax_core.export.model import dtypes_of, write_model
from relax_core.interfaces.bridge import LanguageModel
from relax_core.job import Job
from relax_megatron.lora import Adapters, Read


def export_model(
    job: Job, model: LanguageModel, adapters: Adapters | None, trained: Collection[str], exact: Read, folder: Path
) -> None:
    def merged(name: str, weight: Tensor) -> Tensor:
        return adapters.merged(name, weight, exact) if adapters else weight

    dtypes = dtypes_of(model)
    untrained = {name for name in dtypes if name not in trained and not (adapters and adapters.adapts(name))}
    write_model(job, model, folder, dtypes, untrained, exact, merged)
