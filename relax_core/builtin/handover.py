"""How a trainer's weights reach its engine, and how it takes turns with the services on its GPUs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from relax_core.interfaces.backend import Backend
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.weight_sync import WeightSync
from relax_core.job import Job


class Handover:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.engines: EngineFactory = job.component("engine", "embedded")
        self.engines.prepare(job)
        self._sync: WeightSync = job.component("weight_sync", self.engines.default_sync)
        self._sync.check(self.engines)
        self._offloaded = False
        self._overdue: tuple[Backend, Engine, int] | None = None

    @property
    def takes_turns(self) -> bool:
        return bool(self._job.colocated) or any(demand.colocated for demand in self._job.demands.values())

    def push(self, policy: Backend, engine: Engine, version: int) -> None:
        """While the engine is paused. One that has given up its memory gets the weights at its next turn."""
        if self._offloaded and engine in self._job.colocated:
            self._overdue = policy, engine, version
        else:
            self._overdue = None
            self._sync.push(self._sync.source(policy), engine, version)

    @contextmanager
    def sampling(self, backends: Iterable[Backend]) -> Iterator[None]:
        """Within this block the colocated services have the GPUs, and outside it the backends do."""
        with ExitStack() as stack:
            for backend in backends if self.takes_turns else ():
                stack.enter_context(backend.offloaded())
            # Requests that wait for the engine must not meet its old weights.
            with self._overdue[1].paused() if self._overdue else nullcontext():
                for service in self._job.colocated:
                    service.onload()
                self._offloaded = False
                if self._overdue:
                    self.push(*self._overdue)
            yield
            self.offload()

    def offload(self) -> None:
        for service in self._job.colocated:
            service.offload()
        self._offloaded = True
