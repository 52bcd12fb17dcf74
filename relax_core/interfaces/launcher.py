"""Launchers: where a run's ranks and servers run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

if TYPE_CHECKING:
    from relax_core.config import Config
    from relax_core.job import Job
    from relax_core.serving.process import Program


@dataclass(frozen=True)
class Demand:
    """The servers of one pool."""

    key: str  # the pool's section of the config, such as "engine"
    servers: int
    gpus_each: int | None = None  # None leaves it to the launcher: at most one
    colocated: bool = False  # on the trainers' GPUs
    devices: tuple[int, ...] = ()  # the GPUs of this machine that the config names for them


class Running(Protocol):
    """A server's process, wherever it is."""

    url: str

    async def has_ended(self) -> bool: ...

    async def log_tail(self) -> str: ...


@dataclass
class Launcher(ABC):
    # Whether a run's processes may be on several machines.
    spans_machines: ClassVar[bool] = False

    @abstractmethod
    def plan(self, job: Job) -> list[str]:
        """Asked by every rank, before weights load: describe where they and `job.demands` go, or raise UserError."""

    @abstractmethod
    def run(self, config: Config, arguments: Sequence[str]) -> int | None:
        """Run `relax ARGUMENTS` as each rank, and return the exit code. With None, this process trains by itself."""

    @abstractmethod
    def address(self) -> str:
        """Asked by a rank: the IP address at which the run's servers reach it."""

    @abstractmethod
    def running(self, job: Job, demand: Demand, index: int, program: Program) -> AbstractAsyncContextManager[Running]:
        """Asked by the first rank: a server's process, for the length of the block, or ServerError if it has no room.

        An index is asked for again after its server has failed. Those from `demand.servers` on come from scaling out.
        """
