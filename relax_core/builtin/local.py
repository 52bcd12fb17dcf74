"""The launcher of one machine."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from relax_core.errors import UserError
from relax_core.interfaces.launcher import Demand, Launcher, Running
from relax_core.serving.process import LOOPBACK, Process, Program

if TYPE_CHECKING:
    from relax_core.config import Config
    from relax_core.job import Job


class Local(Launcher):
    def plan(self, job: Job) -> list[str]:
        placed = {key: _gpus_of(job, demand) for key, demand in job.demands.items()}
        return [f"{key}: servers on GPUs {' | '.join(map(','.join, gpus))}" for key, gpus in placed.items() if gpus]

    def run(self, config: Config, arguments: Sequence[str]) -> int | None:
        if not config.run.ranks:
            return None
        from relax_core.launcher import Launcher as Elastic

        return Elastic(config, arguments).run()

    def address(self) -> str:
        return LOOPBACK

    @asynccontextmanager
    async def running(self, job: Job, demand: Demand, index: int, program: Program) -> AsyncIterator[Running]:
        shares = _gpus_of(job, demand)
        process = Process(program, LOOPBACK, shares[index] if shares else None)
        try:
            yield _Here(process)
        finally:
            process.kill()


class _Here:
    def __init__(self, process: Process) -> None:
        self.url, self._process = process.url, process

    async def has_ended(self) -> bool:
        return self._process.has_ended()

    async def log_tail(self) -> str:
        return self._process.log_tail()


def _gpus_of(job: Job, demand: Demand) -> list[list[str]]:
    """For each server, its entries of CUDA_VISIBLE_DEVICES. `devices` counts among the GPUs that the run may see."""
    if not demand.devices:
        return []
    names = list(map(str, demand.devices))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        listed = [name for name in visible.split(",") if name]
        if (last := max(demand.devices)) >= len(listed):
            raise UserError(f"{demand.key}.gpus has {last}, but CUDA_VISIBLE_DEVICES lists {len(listed)} GPUs.")
        names = [listed[gpu] for gpu in demand.devices]
    size = len(names) // demand.servers
    return [names[start : start + size] for start in range(0, len(names), size)]
