"""The launcher ray. Only `relax train` itself and the first rank talk to Ray, so only they import it."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relax_core import UserError, option
from relax_core.interfaces.launcher import Demand, Launcher, Running
from relax_core.placement import NoRoom, Seat, Slot, counted, place_ranks, place_servers, slots_of
from relax_ray.briefing import Briefing

if TYPE_CHECKING:
    from relax_core.config import Config
    from relax_core.job import Job
    from relax_core.serving.process import Program
    from relax_ray.servers import Servers


@dataclass
class Ray(Launcher):
    spans_machines = True

    wait: float = option(120.0, "Seconds to wait for free GPUs, as nodes join or are replaced.", at_least=0)
    nodes: int | None = option(
        None, "For `relax check`: plan for this many nodes, and ask no running cluster.", at_least=1, at_most=10000
    )
    gpus_per_node: int = option(8, "The GPUs on each of launcher.nodes.", at_least=1, at_most=128)

    def __post_init__(self) -> None:
        # Under `uv run`, Ray would upload the working folder, with all its models and keys, and install from it.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        self._briefing = Briefing.from_environment()
        self._trainers = self._briefing.trainers if self._briefing else []
        self._servers: Servers | None = None
        self._connecting = threading.Lock()  # Each pool has a thread of its own.

    def plan(self, job: Job) -> list[str]:
        for demand in job.demands.values():
            if demand.devices:
                key = demand.key
                raise UserError(f"{key}.gpus names GPUs of one machine, but Ray chooses them. Set {key}.gpus_each.")
        if job.is_check:
            return self._preview(job)
        slots = slots_of(job.demands.values())
        servers = job.ranks.on_first(lambda: self._connected().reserve(slots)) if slots else {}
        return _described(self._trainers, servers)

    def run(self, config: Config, arguments: Sequence[str]) -> int:
        from relax_core.launcher import Supervisor
        from relax_ray import cluster
        from relax_ray.trainers import Trainers

        return Supervisor(config, cluster.connect(), Trainers(config, arguments, self.wait).start).run()

    def address(self) -> str:
        return self._briefing.address if self._briefing else self._connected().address

    def running(self, job: Job, demand: Demand, index: int, program: Program) -> AbstractAsyncContextManager[Running]:
        return self._connected().running((demand, index), program)

    def _connected(self) -> Servers:
        from relax_ray.servers import Servers

        with self._connecting:
            self._servers = self._servers or Servers(self._trainers, self.wait)
            return self._servers

    def _preview(self, job: Job) -> list[str]:
        if self.nodes:
            nodes = {f"node {number}": list(map(str, range(self.gpus_per_node))) for number in range(self.nodes)}
        else:
            from relax_ray import cluster

            cluster.connect()
            nodes = cluster.free_gpus()
        try:
            trainers = place_ranks(nodes, job.planned_ranks)
            return _described(trainers, place_servers(nodes, trainers, {}, slots_of(job.demands.values())))
        except NoRoom as error:
            raise error.among(nodes) from None


def _described(trainers: Sequence[Seat], servers: Mapping[Slot, Seat]) -> list[str]:
    """A line for each node."""
    tenants: dict[str, list[str]] = {}
    first = 0
    for seat in trainers:
        last = first + len(seat.gpus) - 1
        tenants[seat.node], first = [f"ranks {first}-{last}" if last > first else f"rank {first}"], last + 1
    pools = Counter((seat.node, demand, len(seat.gpus)) for (demand, _), seat in servers.items())
    for (node, demand, size), count in pools.items():
        pool = f"{counted(count, f'{demand.key} server')} of {counted(size, 'GPU')}"
        tenants.setdefault(node, []).append(f"{pool} among the ranks" if demand.colocated and trainers else pool)
    return [f"{node}: {', '.join(names)}" for node, names in tenants.items()]
