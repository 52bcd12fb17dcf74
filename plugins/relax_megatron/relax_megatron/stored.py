"""Reads parts of weights straight from a transformers checkpoint."""

from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from relax_core import UserError
from relax_core.checkpoints.pieces import Offsets
from relax_core.errors import describe
from relax_core.export.shards import Shards
from relax_megatron.sources import Shape, Source, region


class StoredWeights:
    def __init__(self, path: str) -> None:
        try:
            self._shards = Shards.of_model(path)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"model.path: the weights of {path} do not load. {describe(error)}") from error
        self._path, self._shapes = path, self._shards.tensors()
        self._files = {name: file for file, names in self._shards.shapes.items() for name in names}

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: Shape, source: Source, offsets: Offsets, sizes: Sequence[int]) -> Tensor:
        """A box of the weight `name`, whose whole has `shape`."""
        box = region(offsets, sizes)
        if source.stored and not self.has(name):
            piece = (shape[1] // len(source.stored), *shape[2:])
            experts = range(shape[0])[box[0]]
            return torch.stack(
                [torch.cat([self._read(one.format(e), piece) for one in source.stored])[box[1:]] for e in experts]
            )
        return self._read(name, shape, box)

    def _read(self, name: str, shape: Shape, box: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if not self.has(name):
            raise UserError(f"model.path: {self._path} lacks the weight {name}.")
        if self._shapes[name] != shape:
            raise UserError(f"model.path: {name} has the shape {self._shapes[name]}, but config.json makes it {shape}.")
        with safe_open(self._shards.folder / self._files[name], "pt") as file:
            return file.get_slice(name)[box]
