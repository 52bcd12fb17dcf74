"""Sends each request to the least busy server, and to another if that one fails. It runs on one event loop."""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress
from operator import attrgetter

from relax_core.errors import RunError
from relax_core.serving.server import Refusal, Server, ServerError, Unreachable

Step = Callable[[Server], Awaitable[object]]

# A request that fails this often may be what kills the servers.
REQUEST_ATTEMPTS = 4

# By role. Requests that share one go to the same servers, for their prefix caches.
Affinity = dict[str, Server]


class Router:
    def __init__(self, probe: Step, rank: int = 0) -> None:
        """`probe` raises ServerError for a server that is no longer fit. Each `rank` breaks ties in its own way."""
        self.servers: list[Server] = []  # those that take new requests
        self.roles: list[str] = []
        self.error: BaseException | None = None
        self._probe, self._rank, self._holds = probe, rank, 0
        self._sockets = asyncio.Semaphore(_spare_sockets())
        self._changed, self._open = asyncio.Event(), asyncio.Event()

    @property
    def is_staffed(self) -> bool:
        return bool(self.servers) and len({server.role for server in self.servers}) == len(self.roles)

    async def run[T](self, work: Callable[..., Awaitable[T]], affinity: Affinity, size: int = 1) -> T:
        """Run `work` with one server of each role, in the roles' alphabetical order. It counts as `size` requests."""
        async with self._sockets:
            attempts = 0
            while attempts < REQUEST_ATTEMPTS:
                while not self._open.is_set():
                    await self._open.wait()
                if self.error:
                    raise self.error
                servers = [self._choose(role, affinity) for role in self.roles]
                try:
                    return await _counted(work, servers, size)
                except Refusal as refusal:
                    raise RunError(str(refusal)) from None
                except ServerError as error:
                    failure = error
                await asyncio.gather(*map(self.check, servers))
                # When a whole machine goes, a request may meet several servers that were dead before it came.
                attempts += not (isinstance(failure, Unreachable) and any(each.lost.done() for each in servers))
            raise RunError(f"A request failed {REQUEST_ATTEMPTS} times. {failure}")

    def hold(self) -> None:
        """Keep new requests back until `release`."""
        self._holds += 1
        self.notify()

    def release(self) -> None:
        self._holds -= 1
        self.notify()

    def enlist(self, server: Server) -> None:
        self.servers.append(server)
        self.roles = sorted({*self.roles, server.role})
        self.notify()

    def retire(self, server: Server) -> None:
        """It gets no more requests, and may finish those that it has."""
        if server in self.servers:
            self.servers.remove(server)
            self.notify()

    def drop(self, server: Server, why: ServerError) -> None:
        server.lose(why)
        self.retire(server)

    async def check(self, server: Server) -> None:
        try:
            await self._probe(server)
        except ServerError as error:
            self.drop(server, error)

    def end(self, error: BaseException) -> None:
        """Fail what waits for a server, and all that comes later."""
        self.error = self.error or error
        self.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        while not (self.error or condition()):
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error

    def notify(self) -> None:
        self._changed.set()
        if self.error or (self.is_staffed and not self._holds):
            self._open.set()
        else:
            self._open.clear()

    def _choose(self, role: str, affinity: Affinity) -> Server:
        if (server := affinity.get(role)) is None or server not in self.servers:
            candidates = self.servers if len(self.roles) == 1 else [s for s in self.servers if s.role == role]
            first = self._rank % len(candidates)
            server = affinity[role] = min(candidates[first:] + candidates[:first], key=attrgetter("load"))
        return server


async def _counted[T](work: Callable[..., Awaitable[T]], servers: list[Server], size: int) -> T:
    for server in servers:
        server.load += size
    try:
        result = await work(*servers)
    finally:
        for server in servers:
            server.load -= size
    for server in servers:
        server.served += size
    return result


def _spare_sockets() -> int:
    """A request in flight holds a socket or two. With none left for probes, healthy servers would look dead."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3
