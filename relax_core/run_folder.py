"""The files that a run writes, and how a run finds its place in them again. Only the first rank writes."""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from relax_core.checkpoints import disk
from relax_core.checkpoints.identity import DATA_KEYS, identify, require_same_run
from relax_core.checkpoints.store import CHECKPOINTS, CheckpointStore
from relax_core.config_parser import dump_config
from relax_core.errors import UserError
from relax_core.interfaces.task import Report, Trainer
from relax_core.job import Job

CONFIG, METRICS, EVALUATIONS, ROLLOUTS, MODEL = "config.yaml", "metrics.jsonl", "eval.jsonl", "rollouts", "model"
STATUS, LOCK = "status.json", ".lock"
RECORDS = {METRICS: "step", EVALUATIONS: "eval"}  # how each log's files in ROLLOUTS begin


class RunFolder:
    """Every rank makes the same calls. Within the block, no other run can use the folder."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._ranks, self._say = job, job.ranks, say
        self.path = Path(job.config.run.dir).expanduser()
        self.model = self.path / MODEL
        self.checkpoints = CheckpointStore(self.path, job.ranks)
        self._held = ExitStack()
        self._status: dict[str, Any] = {}
        self._unsynced: list[Path] = []

    def __enter__(self) -> "RunFolder":
        """Checks that the command fits what the folder holds. Nothing is cut back or overwritten yet."""
        with ExitStack() as self._held:
            self._status = self._ranks.on_first(self._claim)
            self.identity = self._ranks.on_first(lambda: identify(self._job.config))
            self._checkpoint = self.checkpoints.newest(self._say)
            self.resumed_step = self._checkpoint.step if self._checkpoint else 0
            self.finished = self._ranks.on_first(self._check)
            self._held = self._held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def begin(self, trainer: Trainer) -> None:
        """Restore the started trainer, and only then drop what was logged after its checkpoint."""
        if self._checkpoint:
            trainer.restore(self._checkpoint)
            self._say(f"Resuming after step {self.resumed_step}, from {self._checkpoint.path}")
        self._write(self.path, self._cut_back)

    def write_step(self, step: int, report: Report) -> None:
        self._write(self.path / METRICS, lambda: self._log(METRICS, step, report))

    def write_evaluation(self, step: int, report: Report) -> None:
        self._write(self.path / EVALUATIONS, lambda: self._log(EVALUATIONS, step, report))

    def write_model(self, trainer: Trainer) -> None:
        """The folder gets its name only once it is whole."""
        unfinished, replaced = self.path / f".{MODEL}.unfinished", self.path / f".{MODEL}.replaced"

        def prepare() -> None:
            for leftover in (unfinished, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            unfinished.mkdir()

        def publish() -> None:
            self._job.model.tokenizer.save_pretrained(unfinished)
            for path in (*unfinished.rglob("*"), unfinished):
                disk.sync(path)
            if self.model.exists():
                self.model.rename(replaced)
            disk.rename(unfinished, self.model)
            shutil.rmtree(replaced, ignore_errors=True)

        self._write(self.model, prepare)
        with self._ranks.failing_together(), disk.writing(self.model):
            trainer.export(unfinished)
        self._write(self.model, publish)

    def publish(self, unpublished: Path, step: int, files: Mapping[str, disk.Checksum]) -> None:
        """Every checkpoint is published here: on the first rank, in the background, and one at a time."""
        self._sync_logs()
        self.checkpoints.publish(unpublished, step, files)
        self._set_status("saved")
        self.checkpoints.rotate(self._job.config.checkpoint.keep)

    def expect_corrected_data(self) -> None:
        self._write(self.path / STATUS, lambda: self._set_status("stopped by data"))

    def finish(self) -> None:
        self._write(self.path, self._sync_logs)
        self._write(self.path / STATUS, lambda: self._set_status("finished"))

    def _claim(self) -> dict[str, Any]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._held.enter_context((self.path / LOCK).open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system releases it however the run ends.
            self.checkpoints.publish_rescued()
        except BlockingIOError:
            raise UserError(f"run.dir: another run is using {self.path}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path / STATUS).read_bytes()))
        return {}

    def _check(self) -> bool:
        """Whether the run is finished already."""
        config, stage = self._job.config, self._status.get("stage")
        logged = any(path.exists() and path.stat().st_size for path in (self.path / METRICS, self.model))
        if stage == "started" and not logged and not self._checkpoint:
            return False
        if not self._checkpoint and not stage:
            names = (CONFIG, METRICS, EVALUATIONS, ROLLOUTS, MODEL, STATUS)
            if taken := [name for name in names if (self.path / name).exists()]:
                raise UserError(f"run.dir: {self.path} holds {taken[0]}, but no checkpoint. Choose another folder.")
            return False

        saved = self._checkpoint.identity if self._checkpoint else self._status["identity"]
        accepted = [*config.checkpoint.accept, *(DATA_KEYS if stage == "stopped by data" else ())]
        changes = require_same_run(saved, self.identity, accepted)
        if stage == "finished" and self._status["steps"] == config.steps and self.model.is_dir():
            return True
        if not self._checkpoint and stage != "started":
            raise UserError(
                f"run.dir: {self.path / CHECKPOINTS} holds no checkpoint to go on from. "
                "Bring one back, or choose another folder."
            )
        if self.resumed_step > config.steps:
            raise UserError(f"run.steps is {config.steps}, but the run in {self.path} is at step {self.resumed_step}.")
        for line in changes if self._checkpoint else [*changes, "The run ended before its first save, so it restarts."]:
            self._say(line)
        return False

    def _cut_back(self) -> None:
        if self._status.get("stage") != "stopped by data":  # That lasts until a checkpoint knows the new data.
            self._set_status("saved" if self._checkpoint else "started")
        disk.write_whole(self.path / CONFIG, [dump_config(self._job.config).encode()])
        self.checkpoints.tidy()
        (self.path / ROLLOUTS).mkdir(exist_ok=True)
        (self.path / METRICS).touch()
        # A step is saved before it is evaluated.
        for log, last in ((METRICS, self.resumed_step), (EVALUATIONS, self.resumed_step - 1)):
            _truncate_after(last, self.path / log)
            for path in (self.path / ROLLOUTS).iterdir():
                if (match := re.fullmatch(rf"{RECORDS[log]}-(\d+)\.jsonl", path.name)) and int(match[1]) > last:
                    path.unlink()

    def _log(self, log: str, step: int, report: Report) -> None:
        if report.records:
            write_lines(path := self.path / ROLLOUTS / f"{RECORDS[log]}-{step:06d}.jsonl", "w", report.records)
            self._unsynced.append(path)
        metrics = {name: value if math.isfinite(value) else None for name, value in report.metrics.items()}
        write_lines(self.path / log, "a", [{"step": step, **metrics}])

    def _sync_logs(self) -> None:
        """A checkpoint must not outlast the lines that lead up to it."""
        records = [self._unsynced.pop(0) for _ in range(len(self._unsynced))]
        for path in (*records, *(self.path / name for name in (METRICS, EVALUATIONS, ROLLOUTS)), self.path):
            with suppress(FileNotFoundError):
                disk.sync(path)

    def _set_status(self, stage: str) -> None:
        status = {"stage": stage, "steps": self._job.config.steps, "identity": self.identity}
        if status != self._status:
            disk.write_whole(self.path / STATUS, [json.dumps(status, indent=1).encode()])
            self._status = status

    def _write(self, what: Path, write: Callable[[], None]) -> None:
        self._ranks.on_first(disk.writing(what)(write))


def write_lines(path: Path, mode: str, objects: Iterable[Mapping[str, Any]]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(item, default=str) + "\n" for item in objects)


def _truncate_after(step: int, log: Path) -> None:
    """A line that a kill tore goes too."""
    if log.exists():
        kept = 0
        with log.open("rb") as lines, suppress(ValueError):
            for line in lines:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
        os.truncate(log, kept)
