"""Where servers come from: a process that the launcher starts, or an address."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Protocol
from urllib.parse import urlsplit

from relax_core.interfaces.launcher import Running
from relax_core.serving.server import Server, ServerError

ATTACH_SECONDS = 5
POLL_SECONDS = 0.25


class Source(Protocol):
    def server(self) -> AbstractAsyncContextManager[Server]:
        """A server that answers, for the length of the block. It can be asked for again."""


@dataclass
class Attached:
    url: str
    key: str = field(repr=False)
    ready_route: str

    @asynccontextmanager
    async def server(self) -> AsyncIterator[Server]:
        server = Server(self.url, self.key)
        try:
            await _wait_for(server, self.ready_route, ATTACH_SECONDS)
            yield server
        finally:
            await server.close()


@dataclass
class Launched:
    running: Callable[[], AbstractAsyncContextManager[Running]]
    key: str = field(repr=False)
    ready_route: str
    start_seconds: float

    @asynccontextmanager
    async def server(self) -> AsyncIterator[Server]:
        async with self.running() as process:
            server = Server(process.url, self.key)
            try:
                await _wait_for(server, self.ready_route, self.start_seconds, process.has_ended)
                yield server
            except ServerError as error:
                raise ServerError(f"{error} Its log ends:\n{server.without_key(await process.log_tail())}") from None
            finally:
                server.farewells.clear()
                await server.close()


def is_address(url: str) -> bool:
    """Like http://host:port, with no login in it."""
    try:
        parts = urlsplit(url)
        plain = not (parts.query or parts.fragment or "@" in url)
        return plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _wait_for(
    server: Server, route: str, seconds: float, has_ended: Callable[[], Awaitable[bool]] | None = None
) -> None:
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while not (has_ended and await has_ended()):
        try:
            await server.get(route, ATTACH_SECONDS)
            return
        except ServerError:
            if clock() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)
    raise ServerError("The server ended as it started.")
