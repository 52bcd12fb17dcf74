"""The files that a run writes. Only the first rank writes."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from relax_core.config_parser import dump_config
from relax_core.errors import UserError
from relax_core.interfaces.task import Report, Trainer
from relax_core.job import Job

CONFIG, METRICS, EVALUATIONS, ROLLOUTS, MODEL = "config.yaml", "metrics.jsonl", "eval.jsonl", "rollouts", "model"


class RunFolder:
    def __init__(self, job: Job) -> None:
        """Checks that the run would overwrite nothing, and writes nothing yet."""
        self._job, self._writes = job, job.ranks.is_first
        self.path = Path(job.config.run.dir).expanduser()
        taken = [name for name in (MODEL, METRICS, CONFIG, EVALUATIONS, ROLLOUTS) if (self.path / name).exists()]
        never_stepped = taken[:1] == [METRICS] and (self.path / METRICS).stat().st_size == 0
        if job.ranks.any(bool(taken) and not never_stepped):
            raise UserError(f"run.dir: {self.path} already holds a run's files. Choose another folder.")

    def create(self) -> None:
        if not self._writes:
            return
        try:
            (self.path / ROLLOUTS).mkdir(parents=True, exist_ok=True)
            (self.path / METRICS).touch()
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        (self.path / EVALUATIONS).unlink(missing_ok=True)
        (self.path / CONFIG).write_text(dump_config(self._job.config), encoding="utf-8")

    def write_step(self, step: int, report: Report) -> None:
        self._write(METRICS, f"step-{step:06d}.jsonl", step, report)

    def write_evaluation(self, step: int, report: Report) -> None:
        self._write(EVALUATIONS, f"eval-{step:06d}.jsonl", step, report)

    def write_model(self, trainer: Trainer) -> Path:
        """The folder gets its name only once it is whole."""
        unfinished = self.path / f".{MODEL}.unfinished"
        if self._writes:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
        trainer.export(unfinished)
        if self._writes:
            self._job.model.tokenizer.save_pretrained(unfinished)
            unfinished.rename(self.path / MODEL)
        return self.path / MODEL

    def _write(self, log: str, records_file: str, step: int, report: Report) -> None:
        if self._writes:
            if report.records:
                write_lines(self.path / ROLLOUTS / records_file, "w", report.records)
            metrics = {name: value if math.isfinite(value) else None for name, value in report.metrics.items()}
            write_lines(self.path / log, "a", [{"step": step, **metrics}])


def write_lines(path: Path, mode: str, objects: Iterable[Mapping[str, Any]]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(item, default=str) + "\n" for item in objects)
