"""Local copies of objects on S3. The processes of a node share one download of each version."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from filelock import FileLock

from relax_core.errors import UserError
from relax_core.storage import s3

# Other formats of the same weights, which are never loaded.
UNUSED_MODEL_FILES = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")


def cache_path(kind: str, identity: object) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return home / "relax" / "s3" / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def local_file(item: s3.S3Object) -> Path:
    return _made_once(cache_path("objects", item), partial(download, item))


def local_model(url: str) -> Path:
    items = {name: item for name, item in s3.under(url).items() if not name.endswith(UNUSED_MODEL_FILES)}
    if not any("/" not in name for name in items):
        raise UserError(f"{url} holds no model. Give the folder that holds config.json.")
    return local_folder(items)


def local_folder(items: Mapping[str, s3.S3Object]) -> Path:
    """A folder that never changes: with one changed object it is another, which shares the other files."""

    def link(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, item in items.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).hardlink_to(local_file(item))

    return _made_once(cache_path("folders", sorted(items.items())), link)


def download(item: s3.S3Object, path: Path) -> None:
    with s3.connected(item.url, "download") as files:
        files.get_file(item.url, str(path))
    if s3.matching(item.url) != [item] or path.stat().st_size != item.size:
        raise UserError(f"{item.url} changed while it was being downloaded. Run the command again.")


def _made_once(path: Path, make: Callable[[Path], None]) -> Path:
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                make(unfinished := path.with_suffix(".unfinished"))
                unfinished.rename(path)
    except OSError as error:
        raise UserError(f"Cannot write to {path.parent}: {error}. Set XDG_CACHE_HOME to a folder with room.") from error
    return path
