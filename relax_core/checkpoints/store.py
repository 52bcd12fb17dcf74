"""The folder `checkpoints/`: what makes a checkpoint whole, and how one is published, found and deleted."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from relax_core.checkpoints import disk
from relax_core.checkpoints.disk import Checksum
from relax_core.checkpoints.shards import Shapes, ShardReader
from relax_core.errors import UserError, describe
from relax_core.ranks import Ranks

FORMAT = 1
CHECKPOINTS, MANIFEST, STATE = "checkpoints", "manifest.json", "state.json"
PUBLISHED = re.compile(r"step-(\d{6,})")
UNPUBLISHED = re.compile(r"\.step-(\d{6,})\.(unfinished|rescued)")
SHARD_FILE = re.compile(r"rank-\d{5,}\.safetensors")


def shard_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


class Checkpoint:
    """One whose files have been verified."""

    def __init__(self, path: Path, step: int, files: list[str], ranks: Ranks) -> None:
        self.path, self.step, self._files, self._ranks = path, step, files, ranks
        state = json.loads((path / STATE).read_bytes())
        self.identity: dict[str, Any] = state["identity"]
        self.values: dict[str, Any] = state["values"]
        self.shapes: Shapes = state["shapes"]
        self.model: dict[str, Any] = state["model"]

    @cached_property
    def reader(self) -> ShardReader:
        return ShardReader([self.path / name for name in self._files if name != STATE], self.shapes)

    def read(self, part: str, tensors: Mapping[str, Tensor]) -> None:
        wanted = {f"{part}/{name}": tensor for name, tensor in tensors.items()}
        saved = {name for name in self.shapes if name.startswith(f"{part}/")}
        unmatched = saved ^ set(self._ranks.gather(list(wanted)))
        with self._ranks.failing_together():
            if unmatched := unmatched or set(self.reader.incomplete()):
                raise UserError(f"{self.path} and this run do not hold the same tensors: see {min(unmatched)}.")
            try:
                self.reader.load(wanted)
            except dcp.CheckpointException as error:
                cause, _ = next(iter(error.failures.values()))
                raise UserError(f"{self.path} cannot be restored. {describe(cause)}") from error


class CheckpointStore:
    def __init__(self, run: Path, ranks: Ranks) -> None:
        self.path, self._ranks = run / CHECKPOINTS, ranks
        self._damaged: list[Path] = []

    def published(self) -> dict[int, Path]:
        """By step, oldest first. A link, or a folder with none of a checkpoint's files, is somebody else's."""
        return {step: path for step, path in self._named(PUBLISHED) if not path.is_symlink() and _own_files(path)}

    def newest(self, say: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is none at all. Every rank calls this. It writes nothing."""
        faults: list[str] = []
        for step, path in reversed(self._ranks.on_first(self.published).items()):
            files, fault = self._verify(step, path)
            if not fault:
                for newer in faults:
                    say(f"{newer} Falling back to step {step}.")
                return Checkpoint(path, step, files, self._ranks)
            faults.append(f"{path} is damaged: {fault}.")
            self._damaged.append(path)
        if faults:
            raise UserError(f"No checkpoint can be restored. {' '.join(faults)}")
        return None

    def unpublished(self, step: int, kind: str = "unfinished") -> Path:
        return self.path / f".step-{step:06d}.{kind}"

    def publish(self, folder: Path, step: int, files: Mapping[str, Checksum]) -> Path:
        """The rename is the moment at which the checkpoint begins to exist."""
        manifest = {"format": FORMAT, "step": step, "files": files}
        disk.write_whole(folder / MANIFEST, [json.dumps(manifest, indent=1).encode()])
        disk.rename(folder, target := self.path / f"step-{step:06d}")
        return target

    def publish_rescued(self) -> None:
        """Make a checkpoint of the shards that surviving ranks wrote, if together they are the whole state."""
        for step, folder in self._named(UNPUBLISHED):
            if folder.suffix == ".rescued" and step > max(self.published(), default=0) and (folder / STATE).exists():
                names = [path.name for path in _own_files(folder) if path.name != MANIFEST]
                if not Checkpoint(folder, step, names, self._ranks).reader.incomplete():
                    checksums = disk.checksums([folder / name for name in names])
                    self.publish(folder, step, dict(zip(names, checksums, strict=True)))

    def rotate(self, keep: int) -> None:
        for path in list(self.published().values())[:-keep]:
            for file in _own_files(path):
                file.unlink()
            with suppress(OSError):  # It stays if somebody has put a file in it.
                path.rmdir()

    def tidy(self) -> None:
        """Remove what killed runs left half written, and move damaged checkpoints out of the way."""
        for _, folder in self._named(UNPUBLISHED):
            shutil.rmtree(folder)
        for path in self._damaged:
            aside = path.with_suffix(".damaged")
            while aside.exists():
                aside = aside.with_name(f"{aside.name}.again")
            disk.rename(path, aside)

    def _named(self, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
        folders = [path for path in self.path.glob("*") if path.is_dir()]
        return sorted((int(match[1]), path) for path in folders if (match := pattern.fullmatch(path.name)))

    def _verify(self, step: int, path: Path) -> tuple[list[str], str]:
        """The checkpoint's files, and what is wrong with it. The ranks share the reading."""
        try:
            files = _read_manifest(step, path)
            faults = [_fault(path / name, files[name]) for name in self._ranks.share(list(files))]
        except OSError as error:
            files, faults = {}, [f"{Path(error.filename or path).name}: {error.strerror}"]
        except (ValueError, LookupError, TypeError):
            files, faults = {}, [f"{MANIFEST} does not describe it"]
        return list(files), next(filter(None, self._ranks.gather(faults)), "")


def _read_manifest(step: int, path: Path) -> dict[str, Checksum]:
    manifest = json.loads((path / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise UserError(
            f"{path} has format {manifest['format']}, and this version of Relax reads format {FORMAT}. "
            "Use the version that wrote it."
        )
    shards = set(filter(SHARD_FILE.fullmatch, manifest["files"]))
    if manifest["step"] != step or set(manifest["files"]) - shards != {STATE}:
        raise ValueError(manifest)
    return manifest["files"]


def _fault(path: Path, expected: Checksum) -> str:
    if (size := path.stat().st_size) != expected["bytes"]:
        return f"{path.name} has {size} bytes in place of {expected['bytes']}"
    return "" if disk.checksum(path) == expected else f"{path.name} does not match its checksum"


def _own_files(folder: Path) -> list[Path]:
    """The manifest comes first, so that a half-deleted checkpoint never looks whole."""
    return sorted(
        path for path in folder.iterdir() if path.name in (MANIFEST, STATE) or SHARD_FILE.fullmatch(path.name)
    )
