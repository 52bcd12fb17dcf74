"""Reaches S3 through fsspec. The endpoint and the credentials come from where the AWS tools keep them."""

import glob
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from relax_core.errors import UserError, describe

SCHEME = "s3://"
CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and AWS_ENDPOINT_URL outside AWS."


@dataclass(frozen=True)
class S3Object:
    """An object as it was when it was listed."""

    url: str
    size: int
    etag: str


def is_s3(path: str) -> bool:
    return path.startswith(SCHEME)


@contextmanager
def connected(url: str, action: str = "read") -> Iterator[Any]:
    """The file system. A failure inside the block is reported under `url`."""
    bucket = url.removeprefix(SCHEME).partition("/")[0]
    # Neither error repeats the address, which may hold a secret.
    if "@" in bucket or ":" in bucket:
        raise UserError(f"An address on S3 is {SCHEME}BUCKET/PATH, with no credentials or host. {CREDENTIALS}")
    if not bucket:
        raise UserError(f"An address on S3 is {SCHEME}BUCKET/PATH, and this one names no bucket.")
    try:
        import s3fs
        from botocore.exceptions import BotoCoreError, NoCredentialsError
    except ImportError as error:
        raise UserError(f"{url} needs s3fs. Install it with: pip install 'relax-core[s3]'") from error
    try:
        yield s3fs.S3FileSystem(use_listings_cache=False)
    except (OSError, BotoCoreError) as error:
        advice = f" {CREDENTIALS}" if isinstance(error, PermissionError | NoCredentialsError) else ""
        raise UserError(f"Cannot {action} {url}. {describe(error).rstrip('.')}.{advice}") from error


def named(url: str) -> S3Object:
    """One object, whose address may have been joined from a folder and a path such as ../images/1.png."""
    with connected(url) as files:
        for item in _objects({url: files.info(posixpath.normpath(url.removeprefix(SCHEME)))}):
            return item
    raise UserError(f"{url} is a folder.")


def matching(pattern: str) -> list[S3Object]:
    """The object of this name, else those that it matches as a glob."""
    with connected(pattern) as files:
        try:
            return _objects({pattern: files.info(pattern)})
        except FileNotFoundError:
            return _objects(files.glob(pattern, detail=True)) if glob.has_magic(pattern) else []


def under(url: str) -> dict[str, S3Object]:
    """The objects in a folder and below it, by their paths within it."""
    prefix = f"{url.rstrip('/')}/"
    with connected(url) as files:
        found = _objects(files.find(prefix, detail=True))
    within = {item.url.removeprefix(prefix): item for item in found if item.url.startswith(prefix)}
    for name in within:
        if ".." in name.split("/") or posixpath.isabs(name):
            raise UserError(f"{prefix}{name} would lie outside its folder once downloaded.")
    return within


def _objects(listing: Mapping[str, Mapping[str, Any]]) -> list[S3Object]:
    return [
        S3Object(SCHEME + entry["name"], entry["size"], entry["ETag"].strip('"'))
        for entry in listing.values()
        if entry["type"] == "file" and not entry["name"].endswith("/")  # Consoles make empty objects for folders.
    ]
