"""Rewrites a safetensors checkpoint with some of its tensors replaced, one shard at a time."""

import json
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from relax_core.errors import RunError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Shards:
    folder: Path
    shapes: dict[str, dict[str, tuple[int, ...]]]  # by file, then by tensor

    @classmethod
    def of(cls, folder: Path) -> "Shards":
        files = [SINGLE]
        if not (folder / SINGLE).is_file():
            files = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        shapes = {}
        for file in files:
            with safe_open(folder / file, "pt") as shard:
                shapes[file] = {name: tuple(shard.get_slice(name).get_shape()) for name in shard.offset_keys()}
        return cls(folder, shapes)

    @classmethod
    def of_model(cls, path: str) -> "Shards":
        """Of a folder, or of a model on the hub, whose weights this downloads."""
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        if not (found := cached_file(path, SINGLE, **quietly)):
            found = cached_file(path, INDEX)
            for file in set(json.loads(Path(found).read_bytes())["weight_map"].values()):
                cached_file(path, file)
        return cls.of(Path(found).parent)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for shapes in self.shapes.values() for name, shape in shapes.items()}

    def rewrite(
        self, folder: Path, new: Collection[str], tensor: Callable[[str], Tensor], dropped: Collection[str] = ()
    ) -> None:
        """Write the same files in `folder`, with `tensor(name)` for each name in `new` and the others' own bytes.

        New names that no shard has go into the last.
        """
        layout = {file: [name for name in names if name not in dropped] for file, names in self.shapes.items()}
        layout[max(layout)] += sorted(set(new) - self.tensors().keys())
        layout = {file: names for file, names in layout.items() if names}
        total_size = sum(self._write(folder, file, names, new, tensor) for file, names in layout.items())
        if SINGLE not in layout:
            weight_map = {name: Path(file).name for file, names in layout.items() for name in names}
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _write(
        self, folder: Path, file: str, names: list[str], new: Collection[str], tensor: Callable[[str], Tensor]
    ) -> int:
        target = folder / Path(file).name  # An index must not lead the export out of its folder.
        with safe_open(self.folder / file, "pt") as base:
            # A copy, since safetensors refuses tensors that share memory, as tied and unfused ones do.
            tensors = {
                name: tensor(name).clone(memory_format=torch.contiguous_format)
                if name in new
                else base.get_tensor(name)
                for name in names
            }
            if any(name in new for name in names) or len(names) != len(self.shapes[file]):
                save_tensors(tensors, target, base.metadata())
            else:
                shutil.copyfile(self.folder / file, target)
        return sum(written.nbytes for written in tensors.values())


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"} | (metadata or {}))
    except SafetensorError as error:
        raise RunError(f"Cannot write {path}: {error}") from error
    path.chmod(mode)  # safetensors leaves a file that only its owner can read.
