"""Downloads a dataset's files from the Hugging Face hub into its cache."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from relax_core.errors import UserError, describe

PREFIX = "hf://datasets/"
ADDRESS = re.compile(
    r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^/:]+))?(?::(?P<split>[\w-]+)|/(?P<pattern>.*))?",
)
OTHER_SPLITS = "test|valid|validation|val|dev|eval"
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json")


def names_dataset(path: str, suffixes: Collection[str]) -> bool:
    """Whether `path` is a hub address rather than a mistyped local one."""
    if path.startswith("hf://"):
        return True
    address = ADDRESS.fullmatch(path)
    if not address or address["pattern"] is not None:
        return False
    return Path(path).suffix.lower() not in suffixes and not os.path.isdir(path.partition("/")[0])


def download(path: str, suffixes: Collection[str]) -> list[Path]:
    import httpx2
    from huggingface_hub import HfApi

    address = ADDRESS.fullmatch(path.removeprefix(PREFIX))
    if not address:
        raise UserError(f"{path}: a hub dataset is written owner/name[:split] or {PREFIX}owner/name/FILES.")
    api, repo, revision = HfApi(), address["repo"], address["revision"]
    try:
        if address["pattern"]:
            patterns = [address["pattern"]]
        else:
            names = api.list_repo_files(repo, repo_type="dataset", revision=revision)
            names = [name for name in names if Path(name).suffix.lower() in suffixes]
            patterns = [glob.escape(name) for name in _split_files(repo, names, address["split"] or "train")]
        # The hub's patterns are fnmatch's, where `*` crosses folders and `**/` needs at least one.
        wanted = [pattern.replace("**/", "*") for pattern in patterns]
        folder = Path(str(api.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=wanted)))
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise UserError(
            f"{path} is no local file, and the hub did not serve it ({describe(error).splitlines()[0]}). "
            "A gated or private dataset needs `hf auth login`."
        ) from error
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _split_files(repo: str, names: list[str], split: str) -> list[str]:
    """The files with the split as a word of their path. Those of a dataset with no splits are all `train`."""

    def having(words: str) -> list[str]:
        return [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE)]

    names = [name for name in names if PurePosixPath(name).name not in NOT_DATA]
    chosen = having(split) or (names if split == "train" and not having(OTHER_SPLITS) else [])
    if not chosen:
        raise UserError(f"{repo} has no files for the split {split!r}. It has: {', '.join(names[:10]) or 'no data'}.")
    # Shards differ in their numbers alone; anything else is another subset, or the same rows in another format.
    subsets = sorted({re.sub(r"\d+(-of-\d+(-[0-9a-f]+)?)?(?=\.\w+$)", "*", name) for name in chosen})
    if len(subsets) > 1:
        raise UserError(f"{repo} has several subsets. Choose with {PREFIX}{repo}/FILES: {', '.join(subsets[:10])}.")
    return chosen
