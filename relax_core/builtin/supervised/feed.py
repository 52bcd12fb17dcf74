"""Keeps the next batches ready: workers build them, and a thread copies them to the device on its own stream."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import torch

from relax_core import RunError
from relax_core.builtin.supervised.rows import Parcel, RowEncoder
from relax_core.builtin.supervised.splits import Address
from relax_core.data.order import RowOrder
from relax_core.errors import DataError
from relax_core.modeling.packing import Packing

PARCELS_PER_WORKER = 2
# A worker that is not forked takes seconds to import torch, and runs the main script again.
START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass(frozen=True)
class Epochs:
    """The batches of a run, from 0. An epoch's last batch may be short."""

    order: RowOrder[Address]
    rows: int
    batch_size: int

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    def __call__(self, index: int) -> list[Address]:
        epoch, step = divmod(index, self.steps)
        visits = range(epoch * self.rows, (epoch + 1) * self.rows)
        return self.order.at(visits[step * self.batch_size :][: self.batch_size])


@dataclass(frozen=True)
class Parcels:
    """A parcel is a function of its index, so the number of workers cannot change it."""

    rows: RowEncoder
    batches: Callable[[int], Sequence[Address]]
    packing: Packing | None

    def __call__(self, index: int) -> Parcel:
        return self.rows.parcel(self.batches(index), self.packing)


def feed(parcels: Parcels, indices: range, workers: int) -> Generator[Parcel]:
    """Every rank reads it in step. Hold a parcel until the device is done with it."""
    ranks = parcels.rows.ranks
    built = _in_workers(parcels, indices, workers) if workers else (parcels(index) for index in indices)
    stream = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None

    def stage() -> Parcel | None:
        parcel = next(built, None)
        if parcel and stream:
            with torch.cuda.stream(stream):
                for micro_batch in parcel.micro_batches:
                    micro_batch.staged()
            stream.synchronize()
        return parcel

    with closing(built), ThreadPoolExecutor(1, "staging") as thread:
        upcoming = thread.submit(stage)
        while parcel := upcoming.result():
            upcoming = thread.submit(stage)
            if errors := ranks.gather([parcel.error] if parcel.error else []):
                raise DataError(errors[0])
            yield parcel


def read_through(
    rows: RowEncoder, addresses: Sequence[Address], batch_size: int, packing: Packing | None, workers: int
) -> closing[Generator[Parcel]]:
    """The same, for one pass over `addresses`."""
    batches = Epochs(RowOrder({"": addresses}, {"": 1}, 0, "file"), len(addresses), batch_size)
    # Starting workers takes longer than a few batches do.
    return closing(feed(Parcels(rows, batches, packing), range(batches.steps), min(workers, batches.steps // 8)))


def _in_workers(parcels: Parcels, indices: range, workers: int) -> Generator[Parcel]:
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context(START_METHOD), initializer=_start_worker, initargs=(parcels,)
    )
    try:
        submitted = (pool.submit(_build, index) for index in indices)
        pending = deque(islice(submitted, PARCELS_PER_WORKER * workers))
        while pending:
            yield pending.popleft().result()
            pending += islice(submitted, 1)
    except BrokenExecutor as error:
        raise RunError("A data worker died, perhaps for lack of memory. Try fewer task.workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


_worker_parcels: Parcels


def _start_worker(parcels: Parcels) -> None:
    global _worker_parcels
    _worker_parcels = parcels
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C reaches the whole process group, and is the trainer's to act on.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_parent_asks, daemon=True).start()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_when_parent_asks() -> None:
    """A scheduler sends SIGTERM to every process, and the trainer then still needs its step's data."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(1)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _build(index: int) -> Parcel:
    return _worker_parcels(index)
