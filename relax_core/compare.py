"""Finds the first place where two runs differ, wall-clock times aside."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from relax_core.checkpoints.store import CheckpointStore
from relax_core.errors import UserError
from relax_core.ranks import Ranks
from relax_core.run_folder import MODEL
from relax_core.run_logs import EVALUATIONS, METRICS, records_file

Tensors = Mapping[str, Callable[[], Tensor]]


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()


def first_difference(first: Path, second: Path) -> str | None:
    """Step by step, and then in the weights."""
    for run in (first, second):
        if not (run / METRICS).is_file():
            raise UserError(f"{run} is not a run folder: it has no {METRICS}.")
    try:
        return next(_in_logs(first, second), None) or next(_in_weights(first, second), None)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the runs: {error}") from error


def _in_logs(*runs: Path) -> Iterator[str]:
    logs = {log: [_metrics(run / log) for run in runs] for log in (METRICS, EVALUATIONS)}
    for step in sorted({step for pair in logs.values() for lines in pair for step in lines}):
        for log, pair in logs.items():
            name = records_file(log, step)
            yield from _in_values(f"step {step}, {name}", *(_records(run / name) for run in runs))
            yield from _in_values(f"step {step}, {log}", *(lines.get(step, MISSING) for lines in pair))


def _in_values(place: str, first: Any, second: Any) -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from _in_values(f"{place}, {key}", first.get(key, MISSING), second.get(key, MISSING))
    elif isinstance(first, list) and isinstance(second, list):
        for index, pair in enumerate(zip(first, second, strict=False)):
            yield from _in_values(f"{place}[{index}]", *pair)
        if len(first) != len(second):
            yield f"{place}: {len(first)} entries against {len(second)}"
    elif first != second and repr(first) != repr(second):  # NaN equals NaN.
        yield f"{place}: {first!r:.100} against {second!r:.100}"


def _in_weights(*runs: Path) -> Iterator[str]:
    """Checkpoints count too where both runs have the same step's: a model may be rounded from its master weights."""
    with ExitStack() as files:
        models = [_exported(run / MODEL, files) for run in runs]
        yield from _in_tensors(MODEL, *models)
    ranks, say = Ranks(0, 1, torch.device("cpu")), partial(print, file=sys.stderr)
    first, second = (CheckpointStore(run, ranks).newest(say) for run in runs)
    if first and second and first.step == second.step:
        saved = [{name: partial(one.reader.whole, name) for name in one.shapes} for one in (first, second)]
        yield from _in_tensors(f"the checkpoint of step {first.step}", *saved)
    elif not models[0]:
        raise UserError("The runs have neither a model nor a checkpoint of the same step, so no weights to compare.")


def _in_tensors(place: str, first: Tensors, second: Tensors) -> Iterator[str]:
    for name in sorted({*first, *second}):
        if name not in first or name not in second:
            yield f"{place}, {name}: only the {'first' if name in first else 'second'} run has it"
            continue
        one, other = first[name](), second[name]()
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            yield f"{place}, {name}: {one.dtype} {list(one.shape)} against {other.dtype} {list(other.shape)}"
        elif not torch.equal(one.view(-1).view(torch.uint8), other.view(-1).view(torch.uint8)):
            yield f"{place}, {name}: differs by up to {(one.double() - other.double()).abs().max():.3g}"


def _exported(folder: Path, files: ExitStack) -> Tensors:
    tensors = {}
    for path in folder.rglob("*.safetensors"):
        file = files.enter_context(safe_open(path, "pt"))
        for name in file.offset_keys():
            tensors[str(path.parent.relative_to(folder) / name)] = partial(file.get_tensor, name)
    return tensors


def _metrics(log: Path) -> dict[int, dict[str, Any]]:
    lines = _lines(log) if log.exists() else []
    untimed = {line.get("step"): {k: v for k, v in line.items() if not k.startswith("time/")} for line in lines}
    if len(untimed) < len(lines) or not all(isinstance(step, int) for step in untimed):
        raise UserError(f"{log} does not have one line for each step.")
    return untimed  # type: ignore[return-value]


def _records(path: Path) -> list[dict[str, Any]] | _Missing:
    """A row is named without its file's folder, since the same data may lie anywhere."""
    if not path.exists():
        return MISSING
    return [line | {"row": os.path.basename(str(line.get("row")))} for line in _lines(path)]


def _lines(path: Path) -> list[dict[str, Any]]:
    try:
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} has a line that is not a JSON object: {error}") from error
