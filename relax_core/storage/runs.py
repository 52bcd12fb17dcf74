"""Which files of a run are kept on S3, and a local copy of them to read."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from relax_core.errors import UserError
from relax_core.storage import cache, s3

# Anything else in a run's folder on S3 is the user's, and is neither read nor deleted.
RUN_FILE = re.compile(
    r"config\.yaml|status\.json|(metrics|eval)\.jsonl|rollouts/(step|eval)-\d+\.(jsonl|png)|model/.+"
    r"|checkpoints/step-\d+/(manifest\.json|state\.json|rank-\d+\.safetensors)"
)
# Each says that its folder is whole.
MARKER = re.compile(r"checkpoints/step-\d+/manifest\.json|model/(config|model_index)\.json")


def working_folder(run: str) -> Path:
    """Where a run with this run.dir writes."""
    if s3.is_s3(run):
        return cache.cache_path("runs", run.rstrip("/"))
    if "://" in run:
        raise UserError(f"run.dir must be a local folder or start with {s3.SCHEME}, not {run.partition('://')[0]}://.")
    return Path(run).expanduser()


def run_objects(url: str) -> dict[str, s3.S3Object]:
    return {name: item for name, item in s3.under(url).items() if RUN_FILE.fullmatch(name)}


def whole(names: Collection[str]) -> list[str]:
    """Without the files of a checkpoint or a model whose upload or deletion was cut short."""
    marked = tuple(f"{posixpath.dirname(name)}/" for name in names if MARKER.fullmatch(name))
    return [name for name in names if name.startswith(marked) or not name.startswith(("checkpoints/", "model/"))]


def readable_run(run: str, *parts: str) -> Path:
    """A local folder with these files and folders of a run, or with all of them. It must not be changed."""
    if not s3.is_s3(run):
        return Path(run).expanduser()
    items = run_objects(run)
    return cache.local_folder({name: items[name] for name in whole(items) if not parts or name.split("/")[0] in parts})
