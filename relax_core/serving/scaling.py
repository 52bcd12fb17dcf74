"""Grows and shrinks a pool while it serves: one operation at a time, on request or by the depth of its queues."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Literal

from relax_core.serving.pool import DRAIN_SECONDS, PROBE_EVERY_SECONDS, Member, Pool
from relax_core.serving.sources import Attached, Source

log = logging.getLogger(__name__)

MOST_SERVERS, KEPT_OPERATIONS = 4096, 1000
# The autoscaler adds a server once requests have queued for this long, and removes one once none has for that long.
BUSY_SECONDS, QUIET_SECONDS = 10, 300
STAGES = ("PENDING", "CREATING", "HEALTH_CHECKING", "WEIGHT_SYNCING", "ACTIVE")

Direction = Literal["out", "in"]


class Rejected(Exception):
    """The request asks for something that cannot be."""


class Busy(Rejected):
    """Another operation is running."""


@dataclass(eq=False)
class Operation:
    direction: Direction
    num_replicas: int
    members: list[Member]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    outcome: str | None = None
    errors: dict[Member, str] = field(default_factory=dict)
    urls: dict[Member, str] = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def status(self) -> str:
        if self.outcome or self.direction == "in":
            return self.outcome or "DRAINING"
        starting = [member.state for member in self.members if not member.joined.done()]
        return min(starting, key=STAGES.index, default="READY")

    def end(self, outcome: str) -> None:
        self.outcome, self.ended_at = outcome, time.time()


class Scaler:
    def __init__(self, pool: Pool, launch: Callable[[int], Source] | None, attach: Callable[[str], Source]) -> None:
        """The pool's present members stay for good. `launch` gets a server's index, and is None if it starts none."""
        self.pool, self._launch, self._attach = pool, launch, attach
        self.operations: dict[str, Operation] = {}
        self._least = len(pool.members)
        self._indices = {member: index for index, member in enumerate(pool.members)}
        self._tasks: set[asyncio.Task[None]] = set()

    def scale_out(self, total: int, urls: Sequence[str] = (), seconds: float | None = None) -> Operation:
        """Start servers until there are `total`. With a total of 0, attach `urls`."""
        self._check(total, urls)
        if not total:
            known = set(map(url_of, self.pool.members))
            members = [self.pool.add(self._attach(url)) for url in dict.fromkeys(urls) if url not in known]
        elif self._launch is None:
            raise Rejected("This run starts no servers. Give engine_urls.")
        else:
            self._indices = {member: self._indices[member] for member in self.pool.members if member in self._indices}
            taken = set(self._indices.values())
            free = islice((index for index in count() if index not in taken), max(0, total - len(self.pool.members)))
            members = []
            for index in free:
                members.append(self.pool.add(self._launch(index)))
                self._indices[members[-1]] = index
        operation = Operation("out", total, members)
        return self._begin(operation, lambda: self._join(operation, seconds))

    def scale_in(
        self, total: int, urls: Sequence[str] = (), seconds: float = DRAIN_SECONDS, *, dry_run: bool = False
    ) -> Operation:
        """Remove the newest servers until `total` are left. With a total of 0, remove `urls`."""
        self._check(total, urls)
        members = self.pool.members[total:] if total else [each for each in self.pool.members if url_of(each) in urls]
        if 0 < total < self._least or set(members) & set(self.pool.members[: self._least]):
            raise Rejected(f"The {self._least} servers that the run started with cannot be removed.")
        operation = Operation("in", total, members[::-1], urls={member: url_of(member) for member in members})
        if dry_run and members:
            operation.end("DRY_RUN")
        return self._begin(operation, lambda: self._remove(operation, seconds))

    def follow_queues(self, most: int) -> None:
        self._run(self._autoscale(most))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _check(self, total: int, urls: Sequence[str]) -> None:
        if not (total or urls) or max(total, len(self.pool.members) + len(urls)) > MOST_SERVERS:
            raise Rejected(f"Give num_replicas or engine_urls, for at most {MOST_SERVERS} servers in all.")
        if running := self._running():
            raise Busy(f"The operation {running.id} is still running.")

    def _running(self) -> Operation | None:
        return next((each for each in self.operations.values() if not each.outcome), None)

    def _begin(self, operation: Operation, work: Callable[[], Coroutine[Any, Any, None]]) -> Operation:
        self.operations = dict(list(self.operations.items())[1 - KEPT_OPERATIONS :]) | {operation.id: operation}
        if not operation.members:
            operation.end("NOOP")
        if not operation.outcome:
            self._run(work())
        return operation

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _join(self, operation: Operation, seconds: float | None) -> None:
        members = operation.members
        waits = [asyncio.create_task(asyncio.wait([member.joined for member in members]))]
        waits.append(asyncio.create_task(operation.cancelled.wait()))  # type: ignore[arg-type]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        cancelled = operation.cancelled.is_set()
        for member in members:
            operation.urls[member] = url_of(member)
            if error := member.joined.result() if member.joined.done() else "It did not join in time.":
                operation.errors[member] = "It was cancelled." if cancelled else str(error)
        await self._removed(members if cancelled else list(operation.errors), DRAIN_SECONDS)
        outcome = "FAILED" if len(operation.errors) == len(members) else "PARTIAL" if operation.errors else "ACTIVE"
        operation.end("CANCELLED" if cancelled else outcome)

    async def _remove(self, operation: Operation, seconds: float) -> None:
        await self._removed(operation.members, seconds)
        operation.end("COMPLETED")

    async def _removed(self, members: list[Member], seconds: float) -> None:
        await asyncio.gather(*(self.pool.remove(member, seconds) for member in members))

    async def _autoscale(self, most: int) -> None:
        clock = asyncio.get_running_loop().time
        queued_at = clear_at = clock()
        while True:
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            size, queued = len(self.pool.members), sum(server.queued for server in self.pool.servers)
            # Less than one waiting request for each server is no queue.
            if queued >= size:
                queued_at = clock()
            else:
                clear_at = clock()
            if self._running():
                queued_at = clear_at = clock()
            elif clock() - clear_at >= BUSY_SECONDS and size < most:
                operation = self.scale_out(size + 1)
                if error := await operation.members[0].joined:
                    log.warning("%s: the autoscaler could not add a server. %s", self.pool.key, error)
                    await asyncio.sleep(QUIET_SECONDS)
            elif clock() - queued_at >= QUIET_SECONDS and size > self._least:
                self.scale_in(size - 1)


def url_of(member: Member) -> str:
    """Empty for a server that has not come up yet."""
    if isinstance(member.source, Attached):
        return member.source.url
    return member.server.url if member.server else ""
