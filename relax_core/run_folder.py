"""The files that a run writes, and how a run finds its place in them again. Only the first rank writes."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Mapping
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
from relax_core.run_logs import EVALUATIONS, METRICS, ROLLOUTS, RunLogs
from relax_core.storage.mirror import Mirror
from relax_core.storage.runs import working_folder
from relax_core.storage.s3 import is_s3

CONFIG, MODEL, STATUS, LOCK = "config.yaml", "model", "status.json", ".lock"


class RunFolder:
    """Every rank makes the same calls. Within the block, no other run can use the folder."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._ranks, self._say = job, job.ranks, say
        self._mirror = Mirror(job.config.run.dir) if is_s3(job.config.run.dir) else None
        self.path = working_folder(job.config.run.dir)
        self.model = self.path / MODEL
        self.model_address = f"{self._mirror.url}/{MODEL}" if self._mirror else str(self.model)
        self.checkpoints = CheckpointStore(self.path, job.ranks)
        self._held = ExitStack()
        self._status: dict[str, Any] = {}
        self._logs = RunLogs(self.path)

    def __enter__(self) -> "RunFolder":
        """Checks that the command fits what the folder holds. Nothing is cut back or overwritten yet."""
        with ExitStack() as self._held:
            self._status = self._ranks.on_first(self._claim)
            if self._mirror:
                self._mirror.require_shared(self._ranks)
            self.identity = self._ranks.on_first(lambda: identify(self._job.config, self._job.model_path))
            self._checkpoint = self.checkpoints.newest(self._say)
            self.resumed_step = self._checkpoint.step if self._checkpoint else 0
            self.finished = self._ranks.on_first(self._check)
            if self.finished:  # Its last upload may have been cut short.
                self._write(self.path, lambda: self._upload(model=True))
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
        self._write(self.path, self._upload)

    def write_step(self, step: int, report: Report) -> None:
        self._write(self.path / METRICS, lambda: self._logs.write(METRICS, step, report))

    def write_evaluation(self, step: int, report: Report) -> None:
        self._write(self.path / EVALUATIONS, lambda: self._logs.write(EVALUATIONS, step, report))

    def write_model(self, trainer: Trainer) -> None:
        """The folder gets its name only once it is whole."""
        unfinished, replaced = self.path / f".{MODEL}.unfinished", self.path / f".{MODEL}.replaced"

        def prepare() -> None:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()

        def publish() -> None:
            self._job.model.save_tokenizer(unfinished)
            for path in (*unfinished.rglob("*"), unfinished):
                disk.sync(path)
            if self.model.exists():
                _retire(replaced, self.model)  # A kill may have left it.
                self.model.rename(replaced)
            disk.rename(unfinished, self.model)
            _retire(replaced, self.model)

        self._write(self.model, prepare)
        with self._ranks.failing_together(), disk.writing(self.model):
            trainer.export(unfinished)
        self._write(self.model, publish)

    def publish(self, unpublished: Path, step: int, files: Mapping[str, disk.Checksum]) -> None:
        """Every checkpoint is published here: on the first rank, in the background, and one at a time."""
        self._logs.sync()  # A checkpoint must not outlast the lines that lead up to it.
        self.checkpoints.publish(unpublished, step, files)
        self._set_status("saved")
        self._upload()
        self.checkpoints.rotate(self._job.config.checkpoint.keep)
        self._upload()

    def expect_corrected_data(self) -> None:
        self._write(self.path / STATUS, lambda: self._set_status("stopped by data"))
        self._write(self.path, self._upload)

    def finish(self) -> None:
        self._write(self.path, self._logs.sync)
        self._write(self.path / STATUS, lambda: self._set_status("finished"))
        self._write(self.path, lambda: self._upload(model=True))

    def _claim(self) -> dict[str, Any]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._held.enter_context((self.path / LOCK).open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system releases it however the run ends.
            if self._mirror:
                self._mirror.pull()
            self.checkpoints.publish_rescued()
        except BlockingIOError:
            raise UserError(f"run.dir: another run is using {self.path}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        return read_status(self.path)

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

        if stage == "finished" and self._status["steps"] == config.steps and self.model.is_dir():
            require_same_run(self._status["identity"], self.identity, finished=True)
            return True
        saved = self._checkpoint.identity if self._checkpoint else self._status["identity"]
        accepted = [*config.checkpoint.accept, *(DATA_KEYS if stage == "stopped by data" else ())]
        changes = require_same_run(saved, self.identity, accepted)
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
        self.checkpoints.rotate(self._job.config.checkpoint.keep)
        self._logs.cut_back(self.resumed_step)

    def _set_status(self, stage: str) -> None:
        status = {"stage": stage, "steps": self._job.config.steps, "identity": self.identity}
        if status != self._status:
            disk.write_whole(self.path / STATUS, [json.dumps(status, indent=1).encode()])
            self._status = status

    def _upload(self, *, model: bool = False) -> None:
        if self._mirror:
            self._mirror.push(model=model)

    def _write(self, what: Path, write: Callable[[], None]) -> None:
        self._ranks.on_first(disk.writing(what)(write))


def read_status(run: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / STATUS).read_bytes()))
    return {}


def _retire(old: Path, new: Path) -> None:
    """A run's models all have the same files, so any other in the old folder is the user's, and moves to the new."""
    for path in sorted(old.rglob("*")):
        if not os.path.lexists(target := new / path.relative_to(old)):
            path.rename(target)
    shutil.rmtree(old, ignore_errors=True)
