"""Writes that survive a power cut, and checksums."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from relax_core.errors import RunError

BLOCK_BYTES = 2**22
READING_THREADS = 8


class Checksum(TypedDict):
    bytes: int
    xxh3: str


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {what}: {error.strerror or error}. "
            "Once that is put right, the same command goes on from the last whole checkpoint."
        ) from error


def write_whole(path: Path, blocks: Iterable[Any], *, rank: int = 0) -> Checksum:
    """The file gets its name only once all of it is on the disk. Several ranks may write the same one."""
    unfinished, digest = path.with_name(f".{path.name}.{rank}"), xxhash.xxh3_128()
    try:
        with unfinished.open("wb") as file:
            for block in blocks:
                file.write(block)
                digest.update(block)
            size = file.tell()
        sync(unfinished)
        rename(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    return {"bytes": size, "xxh3": digest.hexdigest()}


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> Checksum:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
        return {"bytes": file.tell(), "xxh3": digest.hexdigest()}


def checksums(paths: Sequence[Path]) -> list[Checksum]:
    with ThreadPoolExecutor(READING_THREADS) as threads:
        return list(threads.map(checksum, paths))
