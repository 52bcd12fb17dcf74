"""Finds the files that a data path names, and opens them."""

import glob
import io
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from relax_core.data import hub
from relax_core.errors import UserError


def find_files(path: str, suffixes: Collection[str]) -> list[Path]:
    """The files of a name, a glob or a hub dataset, sorted."""
    local = os.path.expanduser(path)
    if os.path.isdir(local):
        raise UserError(f"{path} is a folder. Name a file, or several with a glob such as {Path(path, '*.jsonl')}.")
    if os.path.isfile(local):
        files = [Path(local)]
    elif hub.names_dataset(path, suffixes):
        files = hub.download(path, suffixes)
    else:
        files = [Path(name) for name in glob.glob(local, recursive=True) if os.path.isfile(name)]
    if not files:
        raise UserError(f"There is no data file {path}.")
    for file in files:
        if file.suffix.lower() not in suffixes:
            raise UserError(f"{file}: a data file's name must end in one of {', '.join(suffixes)}.")
    return sorted(files)


@contextmanager
def open_file(file: Path) -> Iterator[io.BufferedReader]:
    """The one place where a data file is opened. A failure while it is open is reported under its name."""
    try:
        with file.open("rb") as stream:
            yield stream
    except UnicodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
