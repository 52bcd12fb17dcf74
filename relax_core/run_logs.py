"""A run's lines of metrics, and the samples behind each line."""

import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from relax_core.checkpoints import disk
from relax_core.interfaces.task import Report

METRICS, EVALUATIONS, ROLLOUTS = "metrics.jsonl", "eval.jsonl", "rollouts"
RECORDS = {METRICS: "step", EVALUATIONS: "eval"}  # how each log's files in ROLLOUTS begin


def records_file(log: str, step: int) -> str:
    return f"{ROLLOUTS}/{RECORDS[log]}-{step:06d}.jsonl"


class RunLogs:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._unsynced: deque[Path] = deque()

    def write(self, log: str, step: int, report: Report) -> None:
        if report.records:
            write_lines(path := self._run / records_file(log, step), "w", report.records)
            self._unsynced.append(path)
        if report.picture:
            (path := (self._run / records_file(log, step)).with_suffix(".png")).write_bytes(report.picture)
            self._unsynced.append(path)
        metrics = {name: value if math.isfinite(value) else None for name, value in report.metrics.items()}
        write_lines(self._run / log, "a", [{"step": step, **metrics}])

    def sync(self) -> None:
        """Another thread may be writing meanwhile."""
        records = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
        for path in (*records, *(self._run / name for name in (*RECORDS, ROLLOUTS)), self._run):
            with suppress(FileNotFoundError):
                disk.sync(path)

    def cut_back(self, step: int) -> None:
        """Leave what there was when `step` was saved, which is before it was evaluated."""
        (self._run / ROLLOUTS).mkdir(exist_ok=True)
        (self._run / METRICS).touch()
        for log, last in ((METRICS, step), (EVALUATIONS, step - 1)):
            _truncate_after(last, self._run / log)
            for path in (self._run / ROLLOUTS).iterdir():
                if (match := re.fullmatch(rf"{RECORDS[log]}-(\d+)\.(jsonl|png)", path.name)) and int(match[1]) > last:
                    path.unlink()


def write_lines(path: Path, mode: str, objects: Iterable[Mapping[str, Any]]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(item, default=str) + "\n" for item in objects)


def _truncate_after(step: int, log: Path) -> None:
    """A line that a kill tore goes too."""
    if log.exists():
        end = 0
        with log.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        end = lines.tell()
        os.truncate(log, end)
