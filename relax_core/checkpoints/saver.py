"""Decides when to save, and saves in the background: training waits only for a copy in host memory."""

import json
import shutil
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType

from torch import Tensor

from relax_core.checkpoints import disk
from relax_core.checkpoints.shards import ShardCopy
from relax_core.checkpoints.store import STATE, shard_file
from relax_core.errors import DataError, RunError, Stopped, UserError
from relax_core.interfaces.state import State
from relax_core.interfaces.task import Trainer
from relax_core.job import Job
from relax_core.run_folder import RunFolder

DEFAULT_SECONDS = 300


@dataclass(frozen=True)
class Snapshot:
    step: int
    shards: ShardCopy
    state: dict[str, object]

    def state_file(self) -> list[bytes]:
        return [json.dumps(self.state).encode()]


class Saver:
    """Every rank makes the same calls. Leaving the block waits for the last save."""

    def __init__(self, job: Job, folder: RunFolder, trainer: Trainer) -> None:
        self._job, self._folder, self._trainer = job, folder, trainer
        self._writers = job.ranks.for_another_thread()
        self._step = self._saved_step = folder.resumed_step
        self._saved_at = time.monotonic()
        self._writing: Future[None] = Future()
        self._writing.set_result(None)
        # With replicas every step is copied, so one copy is taken while another is still being written.
        self._free_shards: ShardCopy | None = None
        self._written_shards: ShardCopy | None = None
        self._latest: Snapshot | None = None
        self._copying = threading.Lock()

    def __enter__(self) -> "Saver":
        if self._job.config.checkpoint.every != 0:
            self._free_shards = ShardCopy(_tensors(self._trainer.state()), self._job.ranks)
            threading.Thread(target=self._allocate, args=(self._free_shards,), name="checkpoint memory").start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or isinstance(error, Stopped):
            self.wait()
        elif isinstance(error, DataError) and self._step:
            self.save()
            self.wait()
            self._folder.expect_corrected_data()
            raise UserError(
                f"{error} Step {self._step} is saved: correct the data in place, and the same command goes on."
            ) from error
        else:
            self.rescue()
            if isinstance(error, UserError | RunError) or self._job.ranks.size == 1:
                wait([self._writing])

    def after_step(self, step: int) -> None:
        self._step, every = step, self._job.config.checkpoint.every
        if self._job.has_replicas:
            self._snapshot()
        overdue = self._writing.done() and time.monotonic() - self._saved_at > DEFAULT_SECONDS
        with self._job.ranks.failing_together():
            if self._writing.done():
                self.wait()
        due = self._job.ranks.any(overdue) if every is None else every and step % every == 0
        if due or (step == self._job.config.steps and every != 0):
            self.save()

    def save(self) -> None:
        """Start saving the last finished step."""
        if self._step > self._saved_step:
            self.wait()
            snapshot = self._snapshot()
            self._saved_step, self._writing = self._step, Future()
            if self._job.has_replicas:
                self._free_shards, self._written_shards = self._written_shards, self._free_shards
            # A daemon, since it may be waiting for a rank that is gone.
            threading.Thread(target=self._run, args=(snapshot,), name="checkpoint", daemon=True).start()

    def wait(self) -> None:
        self._writing.result()

    def rescue(self) -> None:
        """Write this rank's shards of the last step, asking no other rank and no device. Any thread may call it.

        The next start makes a checkpoint of them, if the survivors' shards are all there are.
        """
        with self._copying, suppress(OSError):
            if (snapshot := self._latest) and self._job.has_replicas:
                rank, folder = self._job.ranks.rank, self._folder.checkpoints.unpublished(snapshot.step, "rescued")
                if not (folder / shard_file(rank)).exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    disk.write_whole(folder / STATE, snapshot.state_file(), rank=rank)
                    snapshot.shards.write(folder / shard_file(rank), everything=True)

    def _allocate(self, shards: ShardCopy) -> None:
        with self._copying:
            shards.allocate()

    def _snapshot(self) -> Snapshot:
        if self._latest and self._latest.step == self._step:
            return self._latest
        state = self._trainer.state()
        tensors = _tensors(state)
        self._free_shards = shards = self._free_shards or ShardCopy(tensors, self._job.ranks)
        described = {"identity": self._folder.identity, "values": state.values, "shapes": shards.shapes}
        with self._copying:
            self._latest = None  # A copy that fails halfway has spoiled it.
            shards.take(tensors)
            self._latest = snapshot = Snapshot(self._step, shards, {**described, "model": self._job.model_form()})
        return snapshot

    def _run(self, snapshot: Snapshot) -> None:
        try:
            self._write(snapshot)
        except BaseException as error:
            self._writing.set_exception(error)
        else:
            self._saved_at = time.monotonic()
            self._writing.set_result(None)

    def _write(self, snapshot: Snapshot) -> None:
        ranks, store, step = self._writers, self._folder.checkpoints, snapshot.step
        folder, own_file, what = store.unpublished(step), shard_file(ranks.rank), f"step {step} in {store.path}"
        try:
            with ranks.failing_together(), disk.writing(what):
                folder.mkdir(parents=True, exist_ok=True)
                checksum = snapshot.shards.write(folder / own_file)
            files = dict(ranks.gather([(own_file, checksum)]))
            with ranks.failing_together(), disk.writing(what):
                if ranks.is_first:
                    files[STATE] = disk.write_whole(folder / STATE, snapshot.state_file())
                    self._folder.publish(folder, step, files)
        except RunError:
            with suppress(OSError):
                shutil.rmtree(folder)  # It may be what fills the disk.
            raise


def _tensors(state: State) -> dict[str, Tensor]:
    return {f"{part}/{name}": tensor for part, named in state.tensors.items() for name, tensor in named.items()}
