"""Finds the files that a data path names, and opens them."""

import glob
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from relax_core.data import hub
from relax_core.errors import UserError
from relax_core.storage import cache, s3


@dataclass(frozen=True)
class DataFile:
    """A file as it was when it was found."""

    name: str  # as the user wrote it
    path: Path
    stamp: tuple[int, int]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def folder(self) -> Path | str:
        return self.name.rpartition("/")[0] if s3.is_s3(self.name) else self.path.parent

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A failure while the file is open is reported under its name."""
        try:
            with self.path.open("rb") as stream:
                if _stamp(self.path) != self.stamp:
                    raise UserError(f"{self.name} changed while it was being read. Leave it as it is during a run.")
                yield stream
        except UnicodeError as error:
            raise UserError(f"{self.name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.name}: {error}") from error


def find_files(path: str, suffixes: Collection[str]) -> tuple[DataFile, ...]:
    """The files of a name, a glob or a hub dataset, sorted. Names and globs may be on S3."""
    objects = {item.url: item for item in s3.matching(path)} if s3.is_s3(path) else {}
    names = sorted(objects, key=Path) if s3.is_s3(path) else [str(name) for name in sorted(_local(path, suffixes))]
    if not names:
        raise UserError(f"There is no data file {path}.")
    for name in names:
        if Path(name).suffix.lower() not in suffixes:
            raise UserError(f"{name}: a data file's name must end in one of {', '.join(suffixes)}.")
    paths = [cache.local_file(objects[name]) if objects else Path(name).absolute() for name in names]
    return tuple(DataFile(name, path, _stamp(path)) for name, path in zip(names, paths, strict=True))


def _local(path: str, suffixes: Collection[str]) -> list[Path]:
    local = os.path.expanduser(path)
    if os.path.isdir(local):
        raise UserError(f"{path} is a folder. Name a file, or several with a glob such as {Path(path, '*.jsonl')}.")
    if os.path.isfile(local):
        return [Path(local)]
    if hub.names_dataset(path, suffixes):
        # In a dataset on the hub, text files are licences and notes.
        return hub.download(path, [suffix for suffix in suffixes if suffix != ".txt"])
    return [Path(name) for name in glob.glob(local, recursive=True) if os.path.isfile(name)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
