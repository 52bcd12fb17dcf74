"""A pool of servers that all serve the same weights. It balances requests, and replaces servers that fail.

It knows nothing of tokens or training. Everything here runs on one event loop.
"""

import asyncio
import logging
import resource
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from relax_core.builtin.sglang.server import Refusal, Server, ServerError, Unreachable
from relax_core.builtin.sglang.sources import Source
from relax_core.errors import RunError, UserError

log = logging.getLogger(__name__)
T = TypeVar("T")
Step = Callable[[Server], Awaitable[object]]

PROBE_EVERY_SECONDS = 2
# A request that fails this often may be what kills the servers.
REQUEST_ATTEMPTS = 4
# Starts in a row that serve nothing, after which a source no longer keeps the run waiting.
HOPELESS_STARTS = 3
LONGEST_BACKOFF_SECONDS = 300


@dataclass
class Affinity:
    """Requests that share one go to the same server, for its prefix cache."""

    server: Server | None = None


class Pool:
    def __init__(self, sources: Sequence[Source], vet: Step, load: Step, timeout: float, load_timeout: float) -> None:
        """Before a server's first request, `vet` may reject it and `load` gives it its weights."""
        self.servers: list[Server] = []
        self.error: BaseException | None = None
        self._sources, self._vet, self._load = sources, vet, load
        self._timeout, self._load_timeout = timeout, load_timeout
        self._keepers: list[asyncio.Task[None]] = []
        self._started: set[int] = set()
        self._hopeless: set[int] = set()
        self._pauses, self._paused = 0, list[Server]()
        self._joining, self._updating = 0, False
        self._sockets = asyncio.Semaphore(_spare_sockets())
        self._changed, self._open = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        """Start all servers at once. If one cannot, that is taken for a mistake in the config."""
        self._keepers = [asyncio.create_task(self._keep(*each)) for each in enumerate(self._sources)]
        await self._until(lambda: len(self._started) == len(self._sources))

    async def run(self, work: Callable[[Server], Awaitable[T]], affinity: Affinity) -> T:
        """Run `work` on a server, and again on another if that fails."""
        async with self._sockets:
            return await self._run(work, affinity)

    async def _run(self, work: Callable[[Server], Awaitable[T]], affinity: Affinity) -> T:
        attempts = 0
        while attempts < REQUEST_ATTEMPTS:
            while not self._open.is_set():
                await self._open.wait()
            if self.error:
                raise self.error
            server = affinity.server
            if server is None or server.lost.done():
                server = affinity.server = min(self.servers, key=lambda server: server.load)
            server.load += 1
            try:
                result = await work(server)
                server.served += 1
                return result
            except Refusal as refusal:
                raise RunError(str(refusal)) from None
            except ServerError as error:
                failure = error
            finally:
                server.load -= 1
            await self._probe(server)
            # When a whole machine goes, a request may meet several servers that were dead before it came.
            attempts += not (isinstance(failure, Unreachable) and server.lost.done())
        raise RunError(f"A request failed {REQUEST_ATTEMPTS} times. {failure}")

    async def pause(self) -> None:
        """Hold new requests back. Running ones give up their KV cache, and go on after `resume`."""
        self._pauses += 1
        self._notify()
        if self._pauses == 1:
            self._paused = [server for server in self.servers if server.load]
            await self._on_each(self._paused, lambda server: server.post("/pause_generation", mode="retract"))

    async def resume(self) -> None:
        if self._pauses == 1:
            await self._on_each(self._paused, lambda server: server.post("/continue_generation"))
        self._pauses -= 1
        self._notify()

    async def update(self, load: Step) -> None:
        """While paused: each server takes `load` or leaves the pool, and so will each that joins later."""
        self._updating = True
        try:
            await self._until(lambda: not self._joining)
            self._load = load
            failures = await self._on_each(self.servers, self._give_weights)
            if failures and not self.servers and all(isinstance(failure, Refusal) for failure in failures):
                self.end(error := RunError(f"No SGLang server takes the new weights. {failures[0]}"))
                raise error
        finally:
            self._updating = False
            self._notify()

    def drop(self, server: Server, why: ServerError) -> None:
        server.lose(why)
        if server in self.servers:
            self.servers.remove(server)
            self._notify()

    def end(self, error: BaseException) -> None:
        """Fail what waits for a server, and all that comes later."""
        self.error = self.error or error
        self._notify()

    async def close(self) -> None:
        self.end(RunError("The engine was closed."))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, index: int, source: Source) -> None:
        """Keep one server in the pool for as long as the pool lasts."""
        fruitless = 0
        while not self.error:
            server = None
            try:
                async with source.server() as server:
                    await self._serve(index, server)
            except ServerError as error:
                fruitless = 0 if server and server.served else fruitless + 1
                if fruitless >= HOPELESS_STARTS:
                    self._hopeless.add(index)
                if index not in self._started:
                    self.end(UserError(f"engine: an SGLang server did not start. {error}"))
                elif len(self._hopeless) == len(self._sources):
                    self.end(RunError(f"No SGLang server is left, and none came back. {error}"))
                else:
                    log.warning("An SGLang server is out of the pool, and will be tried again. %s", error)
                    await asyncio.sleep(min(2**fruitless - 1, LONGEST_BACKOFF_SECONDS))
            except Exception as error:
                self.end(error)

    async def _serve(self, index: int, server: Server) -> None:
        watcher = asyncio.create_task(self._watch(server))
        try:
            server.settings = await server.get("/server_info", self._timeout)
            await self._vet(server)
            await self._until(lambda: not self._updating)
            self._joining += 1
            try:
                await self._on_each([server], self._give_weights)
            finally:
                self._joining -= 1
                self._notify()
            if not server.lost.done():
                self.servers.append(server)
                self._started.add(index)
                self._hopeless.discard(index)
                self._notify()
            raise await asyncio.shield(server.lost)
        finally:
            watcher.cancel()
            self.drop(server, ServerError(f"{server.url} left the pool."))

    async def _give_weights(self, server: Server) -> None:
        server.loading_weights = True
        try:
            await server.within(self._load_timeout, self._load(server))
        finally:
            server.loading_weights = False

    async def _watch(self, server: Server) -> None:
        while not server.lost.done():
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            await self._probe(server)

    async def _probe(self, server: Server) -> None:
        # /server_info passes through the scheduler, and so shows one that hangs. Loading weights holds that up.
        route = "/model_info" if server.loading_weights else "/server_info"
        try:
            await server.get(route, self._timeout)
        except ServerError as error:
            if route == "/model_info" or not server.loading_weights:
                self.drop(server, error)

    async def _on_each(self, servers: Iterable[Server], step: Step) -> list[ServerError]:
        """Run `step` on all at once, and drop those on which it fails."""
        failures = []

        async def attempt(server: Server) -> None:
            try:
                await step(server)
            except ServerError as error:
                failures.append(error)
                self.drop(server, error)

        await asyncio.gather(*map(attempt, servers))
        return failures

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.error or condition()):
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error

    def _notify(self) -> None:
        self._changed.set()
        if self.error or (self.servers and not self._pauses):
            self._open.set()
        else:
            self._open.clear()


def _spare_sockets() -> int:
    """Each request in flight holds a socket. With none left for probes, healthy servers would look dead."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # The rest are for files and idle connections.
