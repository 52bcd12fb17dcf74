"""The weights of multi-token prediction, named as in transformers' `MtpModel`: how they start, and their file."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from relax_core import UserError
from relax_core.checkpoints.pieces import Offsets
from relax_core.errors import describe
from relax_core.export.shards import save_tensors
from relax_core.job import Job
from relax_core.modeling.mtp import MTP_WEIGHTS
from relax_megatron.bridge import MegatronBridge
from relax_megatron.mtp_layers import PredictsAhead
from relax_megatron.sources import Shape, Source, region, whole
from relax_megatron.stage import Stage
from relax_megatron.stored import StoredWeights

PREFIX = "mtp."


class Mtp:
    """A new layer starts as a copy of the model's last one, which reads the mean of its two inputs."""

    def __init__(self, job: Job, bridge: MegatronBridge) -> None:
        self._job, self.settings = job, job.config.model.mtp
        if self.settings.alone and job.config.model.lora.rank:
            raise UserError("With model.mtp.alone the model itself is not trained, so model.lora.rank cannot be set.")
        self.stage = partial(type("MtpStage", (PredictsAhead, bridge.stage), {}), settings=self.settings)
        size, last = bridge.config.hidden_size, bridge.config.num_hidden_layers - 1
        self.sources: dict[str, Source] = {}
        self.shapes: dict[str, Shape] = {}
        self._originals: dict[str, tuple[str, Source]] = {}

        def copy(parameter: str, source: Source, original: Source) -> None:
            self.sources[parameter] = source
            for name, its_original in zip(source.names, original.names, strict=True):
                self.shapes[name], self._originals[name] = bridge.shapes[its_original], (its_original, original)

        for index in range(1 if self.settings.repeat else self.settings.depths):
            held, named = f"depths.{index}.", f"{PREFIX}layers.{index}."
            for name, shape in {"enorm": (size,), "hnorm": (size,), "eh_proj": (size, 2 * size)}.items():
                self.sources[f"{held}{name}.weight"] = whole(f"{named}{name}.weight")
                self.shapes[f"{named}{name}.weight"] = shape
            for name, source in (bridge.attention_sources(last) | bridge.mlp_sources(last)).items():
                original = source.under(f"{bridge.prefix}layers.{last}.")
                copy(f"{held}block.{name}", source.under(f"{named}mtp_block."), original)
            copy(f"{held}post_norm.weight", whole(f"{named}post_norm.weight"), bridge.sources()["norm.weight"])
        self._file = self._checked_file()

    def choose_trained(self, stage: Stage) -> None:
        """The depths are trained in full, also beside adapters."""
        if self.settings.alone:
            stage.requires_grad_(False)
        stage.depths.requires_grad_(True)

    def initial(self, name: str, stored: StoredWeights, offsets: Offsets, sizes: Sequence[int]) -> Tensor:
        shape, box = self.shapes[name], region(offsets, sizes)
        if self._file:
            with safe_open(self._file, "pt") as file:
                return file.get_slice(name.removeprefix(PREFIX))[box]
        if name in self._originals:
            original, source = self._originals[name]
            return stored.read(original, shape, source, offsets, sizes)
        return (torch.eye(shape[0]).repeat(1, 2) / 2 if len(shape) == 2 else torch.ones(shape))[box]

    def write(self, read: Callable[[str], Tensor], folder: Path) -> None:
        """Every rank calls this."""
        weights = ((name.removeprefix(PREFIX), read(name)) for name in self.shapes)
        kept = {name: weight.to("cpu", self._job.dtype) for name, weight in weights if self._job.ranks.is_first}
        if kept:
            save_tensors(kept, folder / MTP_WEIGHTS)

    def _checked_file(self) -> str | None:
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        if not (path := cached_file(self._job.model_path, MTP_WEIGHTS, **quietly)):
            return None
        try:
            with safe_open(path, "pt") as file:
                found = {PREFIX + name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"model.path: {path} does not load. {describe(error)}") from error
        for name, shape in self.shapes.items():
            if found.get(name) != shape:
                raise UserError(
                    f"model.mtp.depths={self.settings.depths}, but {path} has no {name.removeprefix(PREFIX)} of shape "
                    f"{shape}. Lower it, set model.mtp.repeat, or move that file away to start new layers."
                )
        return path


def mtp_of(job: Job, bridge: MegatronBridge) -> Mtp | None:
    return Mtp(job, bridge) if job.config.model.mtp.depths else None
