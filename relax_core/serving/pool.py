"""A pool of servers that all serve the same weights. It starts them, watches them, and replaces those that fail.

It knows nothing of tokens or training. Everything here runs on one event loop.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from relax_core.errors import RunError, UserError
from relax_core.serving.router import Router, Step
from relax_core.serving.server import Server, ServerError
from relax_core.serving.sources import Source

log = logging.getLogger(__name__)

PROBE_EVERY_SECONDS = 2
DRAIN_SECONDS, DRAIN_POLL_SECONDS = 30, 0.2
# Starts in a row that serve nothing, after which a source no longer keeps the run waiting.
HOPELESS_STARTS = 3
LONGEST_BACKOFF_SECONDS = 300

State = Literal["PENDING", "CREATING", "HEALTH_CHECKING", "WEIGHT_SYNCING", "ACTIVE", "DRAINING", "FAILED"]


class Crew:
    """Servers that go through the same steps. One on which a step fails leaves the pool."""

    def __init__(self, router: Router, servers: Iterable[Server], seconds: float) -> None:
        self._router, self._servers, self._seconds = router, list(servers), seconds
        self.failures: list[ServerError] = []

    @property
    def servers(self) -> list[Server]:
        return [server for server in self._servers if not server.lost.done()]

    async def each(self, step: Step) -> None:
        async def attempt(server: Server) -> None:
            server.loading_weights = True
            try:
                await server.within(self._seconds, step(server))
            except ServerError as error:
                self.failures.append(error)
                self._router.drop(server, error)
            finally:
                server.loading_weights = False

        await asyncio.gather(*map(attempt, self.servers))

    def dismiss(self, why: ServerError) -> None:
        for server in self.servers:
            self.failures.append(why)
            self._router.drop(server, why)


class Steward(ABC):
    """What a pool must know of its kind of server. Each method raises ServerError if the server fails."""

    @abstractmethod
    async def probe(self, server: Server) -> None:
        """See that it is fit, and note its `queued`, `running` and `leaving` if it tells them."""

    async def admit(self, server: Server) -> None:  # noqa: B027
        """Before its first request: note its `role` and `settings`, or raise UserError if it cannot serve this pool."""

    async def equip(self, crew: Crew) -> None:  # noqa: B027
        """Give the current weights to servers that join."""

    async def interrupt(self, server: Server) -> None:  # noqa: B027
        """Have it answer its open requests now, with what it has."""


@dataclass(eq=False)
class Member:
    """A place in the pool, which one server after another fills."""

    id: int
    source: Source
    state: State = "PENDING"
    server: Server | None = None
    # Holds None once its first server has joined, or why that did not.
    joined: asyncio.Future[Exception | None] = field(default_factory=asyncio.Future)
    fruitless_starts: int = 0
    keeper: asyncio.Task[None] = field(init=False)


class Pool(Router):
    def __init__(self, key: str, steward: Steward, load_seconds: float) -> None:
        """`key` is its section of the config. A step of loading weights may take `load_seconds`."""
        super().__init__(steward.probe)
        self.key, self._steward, self._load_seconds = key, steward, load_seconds
        self.members: list[Member] = []
        self._ids = count()
        self._claimed = self._frozen = self._has_started = False

    async def start(self, sources: Iterable[Source]) -> None:
        """Start all servers at once. If one cannot, that is taken for a mistake in the config."""
        self.hold()
        for joined in asyncio.as_completed([self.add(source).joined for source in sources]):
            if error := await joined:
                raise error if not isinstance(error, ServerError) else self._did_not_start(error)
        self._has_started = True
        self.release()

    def add(self, source: Source) -> Member:
        """It leaves again if its first server does not join."""
        self.members.append(member := Member(next(self._ids), source))
        member.keeper = asyncio.create_task(self._keep(member))
        member.keeper.add_done_callback(lambda _: self._forget(member))
        return member

    async def remove(self, member: Member, drain_seconds: float) -> None:
        """Requests that are still open after `drain_seconds` go on elsewhere."""
        await self.until(lambda: not self._claimed)
        if (server := member.server) and member.state == "ACTIVE":
            member.state = "DRAINING"
            await self._drain(server, drain_seconds)
        member.keeper.cancel()
        await asyncio.wait([member.keeper])

    async def claim(self) -> Crew:
        """All servers. Until `unclaim`, none joins or is removed."""
        self._claimed = True
        await self.until(lambda: all(member.state != "WEIGHT_SYNCING" for member in self.members))
        return Crew(self, self.servers, self._load_seconds)

    def unclaim(self) -> None:
        self._claimed = False
        self.notify()

    async def freeze(self) -> None:
        """Until `thaw`, no server starts: its memory is somebody else's."""
        self._frozen = True
        await self.until(
            lambda: all(each.state in ("PENDING", "FAILED") or each.server in self.servers for each in self.members)
        )

    def thaw(self) -> None:
        self._frozen = False
        self.notify()

    async def close(self) -> None:
        self.end(RunError("The engine was closed."))
        keepers = [member.keeper for member in self.members]
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)

    async def _keep(self, member: Member) -> None:
        """Keep one server in the pool for as long as the member lasts."""
        try:
            while True:
                await self.until(lambda: not self._frozen)
                try:
                    self._enter(member, "CREATING")
                    async with member.source.server() as member.server:
                        await self._serve(member, member.server)
                except ServerError as error:
                    if not member.joined.done() or member.state == "DRAINING":
                        raise
                    await self._back_off(member, error)
        except Exception as error:
            if not member.joined.done():
                member.joined.set_result(error)
            elif member.state != "DRAINING":
                self.end(error)

    def _forget(self, member: Member) -> None:
        if not member.joined.done():
            member.joined.set_result(ServerError("It was removed as it started."))
        self.members.remove(member)
        self.notify()

    async def _serve(self, member: Member, server: Server) -> None:
        watcher = asyncio.create_task(self._watch(server))
        try:
            self._enter(member, "HEALTH_CHECKING")
            await self._steward.admit(server)
            if self._has_started and server.role not in self.roles:
                raise UserError(f"{self.key}: {server.url} has the role {server.role!r}, unlike the pool's servers.")
            await self.until(lambda: not self._claimed)
            self._enter(member, "WEIGHT_SYNCING")
            await self._steward.equip(Crew(self, [server], self._load_seconds))
            if not server.lost.done():
                self.enlist(server)
                self._enter(member, "ACTIVE")
                if not member.joined.done():
                    member.joined.set_result(None)
            raise await asyncio.shield(server.lost)
        finally:
            watcher.cancel()
            self.drop(server, ServerError(f"{server.url} left the pool."))

    async def _back_off(self, member: Member, error: ServerError) -> None:
        lost, member.server = member.server, None
        member.fruitless_starts = 0 if lost and (lost.served or lost.was_busy) else member.fruitless_starts + 1
        self._enter(member, "FAILED")
        if not self.is_staffed and all(each.fruitless_starts >= HOPELESS_STARTS for each in self._absent()):
            raise RunError(f"{self.key}: no server is left, and none came back. {error}")
        log.warning("%s: a server is out of the pool, and will be tried again. %s", self.key, error)
        await asyncio.sleep(min(2**member.fruitless_starts - 1, LONGEST_BACKOFF_SECONDS))

    def _absent(self) -> list[Member]:
        return [member for member in self.members if member.state not in ("ACTIVE", "DRAINING")]

    def _enter(self, member: Member, state: State) -> None:
        member.state = state
        self.notify()

    async def _watch(self, server: Server) -> None:
        while not server.lost.done():
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            await self.check(server)
            server.was_busy |= server.running > 0
            if server.leaving:
                await self._drain(server, DRAIN_SECONDS)
                self.drop(server, ServerError(f"{server.url} was told to stop."))

    async def _drain(self, server: Server, seconds: float) -> None:
        self.retire(server)
        with suppress(ServerError):
            await self._until_idle(server, seconds)
            await server.within(self._load_seconds, self._steward.interrupt(server))
            await self._until_idle(server, PROBE_EVERY_SECONDS)

    async def _until_idle(self, server: Server, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await self._steward.probe(server)
                    if not (server.load or server.queued or server.running):
                        return
                    await asyncio.sleep(DRAIN_POLL_SECONDS)

    def _did_not_start(self, error: ServerError) -> UserError:
        return UserError(f"{self.key}: a server did not start. {error}")
