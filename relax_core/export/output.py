"""Fills a folder that may hold an earlier export, and the user's own files."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from filelock import FileLock, Timeout

from relax_core.checkpoints import disk
from relax_core.errors import RunError, UserError

# Lists the files that Relax wrote, each with its size and time, so that one the user has changed is theirs.
RECORD = ".relax-export.json"
UNFINISHED, LOCK = ".relax-export.unfinished", ".relax-export.lock"
# A loader looks for one of these first.
CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
# What it could take for a part of the export.
MODEL_FILES = (*CONFIGS, "model*.safetensors*", "adapter_model.*", "pytorch_model*")

Stamp = tuple[str, int, int]


@contextmanager
def replacing_export(out: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files take the place of the earlier export's if the block ends well."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give a folder.")
    unfinished = out / UNFINISHED
    try:
        out.mkdir(parents=True, exist_ok=True)
        _refuse_foreign(out, MODEL_FILES)
        with FileLock(out / LOCK, timeout=0):
            try:
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                yield unfinished
                _move(unfinished, out)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
                (out / LOCK).unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"Another export is writing to {out}.") from None
    except OSError as error:
        raise RunError(f"Cannot export to {out}: {error}") from error


def _move(unfinished: Path, out: Path) -> None:
    """The config goes first and comes last, so that a mix of two exports never loads."""
    new = sorted(_files(unfinished), key=lambda path: path.name in CONFIGS)
    _refuse_foreign(out, [escape(path.name) + "/*" * path.is_dir() for path in unfinished.iterdir()])
    old = sorted(_own_files(out), key=lambda path: path.name not in CONFIGS)
    for path in new:
        disk.sync(path)
    stamps = [*(_stamp(path, out) for path in old), *(_stamp(path, unfinished) for path in new)]
    disk.write_whole(out / RECORD, [json.dumps(stamps).encode()])
    for path in old:
        path.unlink()
    for path in new:
        (target := out / path.relative_to(unfinished)).parent.mkdir(exist_ok=True)
        disk.rename(path, target)


def _refuse_foreign(out: Path, patterns: Iterable[str]) -> None:
    for path in sorted({path for pattern in patterns for path in out.glob(pattern)} - _own_files(out)):
        raise UserError(f"{path} is not as `relax export` wrote it. Move it away, or choose another folder.")


def _own_files(out: Path) -> set[Path]:
    recorded = set()
    with suppress(FileNotFoundError, ValueError, TypeError):
        recorded = set(map(tuple, json.loads((out / RECORD).read_bytes())))
    return {path for path in _files(out) if _stamp(path, out) in recorded}


def _files(folder: Path) -> list[Path]:
    """A pipeline's files lie one folder down."""
    return [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if not path.is_dir()]


def _stamp(path: Path, folder: Path) -> Stamp:
    status = path.lstat()
    return str(path.relative_to(folder)), status.st_size, status.st_mtime_ns
