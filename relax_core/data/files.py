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


@dataclass(frozen=True)
class DataFile:
    """A file as it was when it was found."""

    name: Path  # as the user wrote it
    path: Path
    stamp: tuple[int, int]

    @property
    def suffix(self) -> str:
        return self.name.suffix.lower()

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
    """The files of a name, a glob or a hub dataset, sorted."""
    local = os.path.expanduser(path)
    if os.path.isdir(local):
        raise UserError(f"{path} is a folder. Name a file, or several with a glob such as {Path(path, '*.jsonl')}.")
    if os.path.isfile(local):
        names = [Path(local)]
    elif hub.names_dataset(path, suffixes):
        names = hub.download(path, suffixes)
    else:
        names = [Path(name) for name in glob.glob(local, recursive=True) if os.path.isfile(name)]
    if not names:
        raise UserError(f"There is no data file {path}.")
    files = tuple(DataFile(name, name.absolute(), _stamp(name)) for name in sorted(names))
    for file in files:
        if file.suffix not in suffixes:
            raise UserError(f"{file.name}: a data file's name must end in one of {', '.join(suffixes)}.")
    return files


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
