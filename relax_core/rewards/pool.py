"""The scoring processes. Each has a thread here that feeds it, holds it to the time limit and replaces it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil

from relax_core.errors import describe
from relax_core.interfaces.reward import Reply
from relax_core.rewards import worker as reward_worker
from relax_core.rewards.worker import PartScore

# By default a pool starts with a worker a core. A reward that waits leaves its core idle, so then the pool grows.
MAX_COMPUTING_WORKERS = 8
MAX_WORKERS = 64
MAX_GROWN_BYTES = 2 * 2**30
FIRST_POLL_SECONDS, LATER_POLL_SECONDS = 0.05, 0.2

# Not multiprocessing's spawn, which would import the main script again, and torch with it.
BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {reward_worker.__name__} import main; main(int(sys.argv[1]))"


class WorkerLost(Exception):
    """The process has been ended, for the reason given."""


class _Task(NamedTuple):
    key: str
    replies: Sequence[Reply]
    seconds: float
    future: Future[list[PartScore]]


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # so that what a reward starts is killed with it
            )
        self._state = psutil.Process(self._process.pid)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def memory(self) -> int:
        return self._state.memory_info().rss

    @property
    def waits(self) -> bool:
        """Whether its reward leaves the core idle. CPU time would not tell: it is also low when the cores are taken."""
        return (
            _asleep(self._state)
            and all(map(_asleep, self._state.children(recursive=True)))
            and not self._connection.poll()  # It also sleeps once it has answered.
        )

    def ask(self, message: object, while_waiting: Callable[[], None]) -> Any:
        """`while_waiting` may raise `WorkerLost` to give up."""
        try:
            self._connection.send(message)
            pause = FIRST_POLL_SECONDS
            while not self._connection.poll(pause):
                pause = min(2 * pause, LATER_POLL_SECONDS)
                if not self.alive:  # A child of it may still hold the connection open.
                    raise EOFError
                while_waiting()
            return self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            raise WorkerLost(f"its process died with code {self._process.returncode}") from None
        except WorkerLost:
            self.kill()
            raise

    def kill(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            with self._process, suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


class RewardPool:
    def __init__(self, recipes: Mapping[str, bytes], size: int | None) -> None:
        self._recipes = dict(recipes)
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._starting = 0
        self._closed = False
        self._most = size or MAX_WORKERS
        for _ in range(size or min(_cores(), MAX_COMPUTING_WORKERS)):
            self._add_worker(extra=False)

    def submit(self, key: str, replies: Sequence[Reply], seconds: float) -> Future[list[PartScore]]:
        """The future always gets a result: a failure is a score with an error."""
        task = _Task(key, replies, seconds, Future())
        with self._lock:
            if self._closed:
                raise RuntimeError("The reward pool is closed.")
            self._tasks.put(task)
        return task.future

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _add_worker(self, *, extra: bool) -> None:
        with self._lock:
            self._starting += 1
            self._threads.append(threading.Thread(target=self._serve, args=(extra,), name="reward", daemon=True))
            self._threads[-1].start()

    def _serve(self, extra: bool) -> None:
        worker = None
        with suppress(Exception):  # The first task tries again, and reports the cause.
            worker = self._start()
        with self._lock:
            self._starting -= 1
            if extra and not worker:  # There may be no room for another copy of the rewards.
                self._most = 0
                return
        while task := self._tasks.get():
            try:
                self._stop_if_closed()
                if worker and not worker.alive:
                    worker.kill()
                    worker = None
                worker = worker or self._start()
                task.future.set_result(self._score(worker, task))
            except Exception as error:
                reason = str(error) if isinstance(error, WorkerLost) else describe(error)
                task.future.set_result([PartScore(error=reason)] * len(task.replies))
        if worker:
            worker.kill()

    def _start(self) -> _Worker:
        worker = _Worker()
        if failure := worker.ask(self._recipes, self._stop_if_closed):
            worker.kill()
            raise WorkerLost(f"it does not load in a new process. {failure}")
        return worker

    def _score(self, worker: _Worker, task: _Task) -> list[PartScore]:
        deadline = time.monotonic() + task.seconds

        def while_waiting() -> None:
            self._stop_if_closed()
            if time.monotonic() > deadline:
                raise WorkerLost(f"no answer within reward.timeout={task.seconds:g}")
            self._grow_beside(worker)

        return worker.ask((task.key, task.replies), while_waiting)

    def _grow_beside(self, worker: _Worker) -> None:
        with self._lock, suppress(psutil.Error):
            size = len(self._threads)
            wanted = not self._closed and size < self._most and self._tasks.qsize() > self._starting
            if wanted and worker.memory * (size + 1) <= MAX_GROWN_BYTES and worker.waits:
                self._add_worker(extra=True)

    def _stop_if_closed(self) -> None:
        if self._closed:
            raise WorkerLost("the run has ended")


def _asleep(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_SLEEPING


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
