"""What makes two commands the same run: the settings that shape training, and the content of the model and data."""

import json
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash
from transformers.utils import cached_file

from relax_core.checkpoints.disk import checksum, checksums
from relax_core.config import Config
from relax_core.config_parser import storable
from relax_core.data.files import find_files
from relax_core.data.index import SUFFIXES
from relax_core.errors import UserError, describe
from relax_core.interfaces.bridge import PIPELINE_INDEX, pipeline_folder, pipeline_parts
from relax_core.modeling.mtp import MTP_WEIGHTS

# These decide where and how fast a run goes, or what it reports, and not what it learns.
FREE_KEYS = (
    "run.*", "checkpoint.*", "eval.*", "backend.*", "engine.*", "weight_sync.*", "model.compile", "rollout.overlap",
    "task.workers", "reward.workers", "reward.timeout", "reward.*url", "reward.*token_env", "reward.*attempts",
    "launcher.*", "*.engine.*", "judges.*.gpus", "teachers.*.gpus",
    "agent.timeout", "agent.concurrency", "agent.gateway.*", "agent.*.urls",
)  # fmt: skip
FIXED_KEYS = ("run.seed", "eval.holdout")
DATA_KEYS = ("data.path", "data.mix.*.path")
MODEL_KEY = "model.path"
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    MTP_WEIGHTS,
)


def identify(config: Config, model_path: str) -> dict[str, Any]:
    """As JSON. A key in "contents" names files, and is judged by what they hold."""
    settings = _settings(config)
    contents = {MODEL_KEY: model_hash(model_path)}
    for key, value in settings.items():
        if matches(key, DATA_KEYS) and value:
            name, _, rows = value.partition("@[")
            contents[key] = _hash([file.path for file in find_files(name, SUFFIXES)], rows)
        elif fnmatchcase(key, "reward.*name") and ".py:" in str(value):
            file, _, function = value.rpartition(":")
            if (path := Path(file).expanduser()).is_file():
                contents[key] = f"{checksum(path)['xxh3']}:{function}"
    return {"settings": settings, "contents": contents}


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """How each key differs, in words."""
    # A setting that Relax gained after the save had its default.
    before, now = _settings(Config()) | saved["settings"], current["settings"]
    found = {}
    for key in sorted({*before, *now}):
        content_before, content = saved["contents"].get(key), current["contents"].get(key)
        if content and content_before and content != content_before:
            same_path = before[key] == now[key]
            found[key] = f"the content of {now[key]} " + ("has changed" if same_path else f"is not {before[key]}'s")
        elif before.get(key) != now.get(key) and not (content and content_before):
            found[key] = f"was {json.dumps(before.get(key))}, is {json.dumps(now.get(key))}"
    return found


def require_same_run(
    saved: Mapping[str, Any], current: Mapping[str, Any], accepted: Collection[str] = (), *, finished: bool = False
) -> list[str]:
    """Raise unless every difference is accepted, and return a line for each. A finished run can accept none."""
    found = differences(saved, current)
    if MODEL_KEY in found:
        raise UserError(
            f"{MODEL_KEY}: {found[MODEL_KEY]}, so this is not the base model that the run started from. "
            "Name a copy of that one, or choose another run.dir."
        )
    if "task.name" in found:
        raise UserError(
            f"run.dir holds a run of another task. task.name: {found['task.name']}. Choose another run.dir."
        )
    if finished and found:
        raise UserError(
            f"run.dir holds a finished run with other settings. {_listed(found, found)}. "
            "Choose another run.dir, or take that run further with a larger run.steps."
        )
    # Correcting a reward's code where it stands is how a run that it stopped goes on.
    corrected = [key for key in found if key.startswith("reward.") and _same(key, saved, current)]
    if refused := [key for key in found if not matches(key, [*accepted, *corrected])]:
        raise UserError(
            f"run.dir holds a run with other settings. {_listed(found, refused)}. "
            f"Choose another run.dir, or go on with the change by adding 'checkpoint.accept=[{','.join(refused)}]'."
        )
    return [f"Going on with a change to {key}: {how}." for key, how in found.items()]


def matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def model_hash(path: str) -> str:
    """Of the weights, the config and the tokenizer. A hub model and a copy of it in a folder have the same."""

    def find(name: str) -> list[Path]:
        # Offline, a file that the model never had looks like one that cannot be reached.
        found = cached_file(
            path, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        return [Path(found)] if found else []

    try:
        weights = find("model.safetensors")
        for index in [] if weights else find("model.safetensors.index.json"):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            weights = [file for name in names for file in find(name)]
        if not weights and find(PIPELINE_INDEX):
            parts = pipeline_parts(pipeline_folder(path))
            weights = [
                file for part in parts for kind in ("*.safetensors", "*.json") for file in sorted(part.glob(kind))
            ]
        weights = weights or sorted(Path(path).rglob("*.safetensors"))
        if not weights and not Path(path).is_dir():
            raise FileNotFoundError("the hub served no model.safetensors")
        return _hash([*weights, *(file for name in MODEL_FILES for file in find(name))])
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{MODEL_KEY}: the weights of {path} cannot be read. {describe(error)}") from error


def _listed(found: Mapping[str, str], keys: Collection[str]) -> str:
    return "; ".join(f"{key}: {found[key]}" for key in keys)


def _same(key: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    return saved["settings"].get(key) == current["settings"].get(key)


def _hash(files: list[Path], *more: str) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([checksums(files), *more]).encode())


def _settings(config: Config) -> dict[str, Any]:
    flat = _flat(json.loads(json.dumps(storable(config), default=str)))
    return {key: value for key, value in flat if key in FIXED_KEYS or not matches(key, FREE_KEYS)}


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
