"""Keeps a run's folder on S3 equal to the local one that the run works in."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relax_core.checkpoints import disk
from relax_core.errors import RunError, UserError
from relax_core.ranks import Ranks
from relax_core.storage import cache, s3
from relax_core.storage.runs import MARKER, RUN_FILE, run_objects, whole, working_folder

RECORD, LOCK, STATUS = ".mirror.json", ".lock", "status.json"
TRANSFERS = 8


class Synced(NamedTuple):
    """An object on S3, and the local file as it was when the two were equal."""

    etag: str
    stamp: str


class Mirror:
    """Used by the first rank, while it holds the local folder's lock."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.path = working_folder(url)
        self._synced: dict[str, Synced] = {}

    def pull(self) -> None:
        """The local folder may be ahead, and stays as it is if S3 is as this node left it. Otherwise S3 is right."""
        with suppress(FileNotFoundError):
            self._synced = {name: Synced(*pair) for name, pair in json.loads((self.path / RECORD).read_bytes()).items()}
        items = run_objects(self.url)
        if items and STATUS not in items:
            raise UserError(f"run.dir: {self.url} holds {min(items)}, but no run of Relax. Choose another folder.")
        wanted = whole(items)
        same = {name for name, item in items.items() if name in self._synced and self._synced[name].etag == item.etag}
        kept = {name for name in same.intersection(wanted) if self._synced[name].stamp == self._stamp(name)}
        # Other files grow or are replaced, but a checkpoint's change only by damage.
        intact = all(name in kept if name.startswith("checkpoints/") else self._stamp(name) for name in wanted)
        if intact and same == items.keys() == self._synced.keys():
            return
        # First the record, so that a pull that is cut short is done again.
        (self.path / RECORD).unlink(missing_ok=True)
        self._remove_all_but({LOCK, *kept})

        def download(name: str) -> None:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            cache.download(items[name], self.path / name)
            disk.sync(self.path / name)

        with ThreadPoolExecutor(TRANSFERS) as threads:
            list(threads.map(download, set(wanted) - kept))
        self._synced = {name: Synced(item.etag, self._stamp(name)) for name, item in items.items()}
        self._record()

    def push(self, *, model: bool = False) -> None:
        """However this is cut short, S3 holds a run that can be resumed. The model goes only when asked for."""
        try:
            self._require_sole_writer()
            names = {path.relative_to(self.path).as_posix() for path in self._files()}
            names = {name for name in names if RUN_FILE.fullmatch(name)}
            stale = {
                name
                for name in names | self._synced.keys()
                if (model or not name.startswith("model/"))
                and (name not in names or name not in self._synced or self._synced[name].stamp != self._stamp(name))
            }
            markers = set(filter(MARKER.fullmatch, stale))
            new, gone = stale & names, stale - names
            rewritten = markers & new & self._synced.keys()
            # The status claims a folder at first, and later vouches for all that it holds.
            claim, vouch = (set(), {STATUS}) if STATUS in self._synced else ({STATUS}, set())
            old_model = {name for name in gone if name.startswith("model/")}
            for act, stage in (
                (self._upload, new & claim),
                (self._delete, rewritten),
                (self._delete, old_model),
                (self._upload, new - markers - {STATUS}),
                (self._upload, new & markers),
                (self._upload, new & vouch),
                (self._delete, gone & markers),
                (self._delete, gone - markers - old_model),
            ):
                with ThreadPoolExecutor(TRANSFERS) as threads:
                    list(threads.map(act, stage))
        except UserError as error:
            raise RunError(f"{error} The run is still in {self.path}, and the same command goes on.") from error
        finally:
            self._record()

    def require_shared(self, ranks: Ranks) -> None:
        """Every rank calls this. Each writes its part of a checkpoint here, and the first uploads them all."""
        token = self.path / ranks.on_first(lambda: f".seen-{os.urandom(8).hex()}")
        ranks.on_first(token.touch)
        unseen = ranks.any(not token.exists())
        ranks.on_first(token.unlink)
        if unseen:
            raise UserError(f"run.dir: not every rank sees {self.path}. Set XDG_CACHE_HOME to a folder they share.")

    def _require_sole_writer(self) -> None:
        items = run_objects(self.url)
        for name, item in items.items():
            if name not in self._synced or self._synced[name].etag != item.etag:
                raise RunError(f"Another run has written {item.url}, so this one stops. Give each its own run.dir.")
        self._synced = {name: self._synced[name] for name in items}

    def _upload(self, name: str) -> None:
        url, path, stamp = f"{self.url}/{name}", self.path / name, self._stamp(name)
        with s3.connected(url, "upload") as files:
            if path.suffix == ".jsonl":  # The run may be appending to it.
                files.pipe_file(url, path.read_bytes())
            else:
                files.put_file(str(path), url)
        self._synced[name] = Synced(s3.named(url).etag, stamp)

    def _delete(self, name: str) -> None:
        with s3.connected(url := f"{self.url}/{name}", "delete") as files:
            files.rm_file(url)
        del self._synced[name]

    def _files(self) -> list[Path]:
        return [Path(folder, name) for folder, _, names in os.walk(self.path) for name in names]

    def _remove_all_but(self, names: set[str]) -> None:
        for path in self._files():
            if path.relative_to(self.path).as_posix() not in names:
                path.unlink()
        for folder, _, _ in list(os.walk(self.path, topdown=False))[:-1]:
            with suppress(OSError):
                os.rmdir(folder)

    def _stamp(self, name: str) -> str:
        with suppress(FileNotFoundError):
            status = (self.path / name).stat()
            return f"{status.st_size}:{status.st_mtime_ns}"
        return ""

    def _record(self) -> None:
        disk.write_whole(self.path / RECORD, [json.dumps(self._synced).encode()])
