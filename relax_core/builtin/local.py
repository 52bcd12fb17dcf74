"""The launcher of one machine."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from relax_core.errors import UserError
from relax_core.interfaces.launcher import Demand, Launcher, Running
from relax_core.placement import NoRoom, Seat, Slot, counted, gpus_each, place_servers, slots_of
from relax_core.rank_processes import RankProcesses, sockets_on
from relax_core.serving.process import LOOPBACK, Process, Program

if TYPE_CHECKING:
    from relax_core.config import Config
    from relax_core.job import Job

HERE = "this machine"


@dataclass
class Local(Launcher):
    def __post_init__(self) -> None:
        self._seats: dict[Slot, Seat] = {}
        self._placing = threading.Lock()  # Each pool has a thread of its own.

    def plan(self, job: Job) -> list[str]:
        _require_gpus(job.config)
        self._place(job, slots_of(job.demands.values()))
        lines = []
        for key, demand in job.demands.items():
            if shares := [",".join(self._seats[slot].gpus) for slot in slots_of([demand]) if slot in self._seats]:
                lines.append(f"{key}: servers on GPUs {' | '.join(shares)}{', colocated' * demand.colocated}")
        return lines

    def run(self, config: Config, arguments: Sequence[str]) -> int | None:
        if not (ranks := config.run.ranks):
            return None
        from relax_core.launcher import Supervisor

        _require_gpus(config)
        threads = {"OMP_NUM_THREADS": str(max(1, (psutil.cpu_count() or 1) // ranks))}
        environment = {**threads, **os.environ, **sockets_on(LOOPBACK)}
        return Supervisor(config, LOOPBACK, lambda own: RankProcesses(arguments, range(ranks), environment | own)).run()

    def address(self) -> str:
        return LOOPBACK

    @asynccontextmanager
    async def running(self, job: Job, demand: Demand, index: int, program: Program) -> AsyncIterator[Running]:
        from relax_core.serving.server import ServerError

        slot = (demand, index)
        self._place(job, slots_of([*job.demands.values(), demand]))
        try:
            self._place(job, [slot])
        except NoRoom as error:
            raise ServerError(str(error)) from None
        process = Process(program, LOOPBACK, self._seats[slot].gpus if slot in self._seats else None)
        try:
            yield _Here(process)
        finally:
            process.kill()
            if index >= demand.servers:
                with self._placing:
                    self._seats.pop(slot, None)

    def _place(self, job: Job, slots: Iterable[Slot]) -> None:
        """A server gets no seat if there are no GPUs or if it asks for none. It then sees those that the ranks do."""
        names, wanted = _gpu_names(), []
        with self._placing:
            for demand, index in (slot for slot in slots if slot not in self._seats):
                if demand.devices and index < demand.servers:
                    size = gpus_each(demand)
                    self._seats[demand, index] = Seat(HERE, _named(demand)[index * size : (index + 1) * size])
                elif names and (demand.devices or demand.gpus_each or demand.colocated):
                    wanted.append((demand, index))
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", job.planned_ranks))
            trainers = [Seat(HERE, tuple(names[:ranks]))] if ranks else []
            self._seats |= place_servers({HERE: names}, trainers, self._seats, wanted)


class _Here:
    def __init__(self, process: Process) -> None:
        self.url, self._process = process.url, process

    async def has_ended(self) -> bool:
        return self._process.has_ended()

    async def log_tail(self) -> str:
        return self._process.log_tail()


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _require_gpus(config: Config) -> None:
    if 0 < _gpu_count() < (config.run.ranks or 1) and "RANK" not in os.environ:
        raise UserError(f"run.ranks is {config.run.ranks}, but this machine has {counted(_gpu_count(), 'GPU')}.")


def _gpu_names() -> list[str]:
    """The GPUs that the run may see, as entries of CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(map(str, range(_gpu_count())))
    return [name for name in visible.split(",") if name not in ("", "-1")]


def _named(demand: Demand) -> tuple[str, ...]:
    """`devices` counts among the GPUs that the run may see."""
    if not (names := _gpu_names()) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return tuple(map(str, demand.devices))
    if (last := max(demand.devices)) >= len(names):
        raise UserError(f"{demand.key}.gpus has {last}, but the run sees {len(names)} GPUs.")
    return tuple(names[gpu] for gpu in demand.devices)
