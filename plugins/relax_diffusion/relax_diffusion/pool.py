"""Servers that the launcher places. Every rank asks them for images, and the first sends them weights."""

import asyncio
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from itertools import count

from torch import Tensor

from relax_core import RunError
from relax_core.interfaces.launcher import Running
from relax_core.job import Job
from relax_core.serving.background import Background
from relax_core.serving.process import Program
from relax_core.serving.server import Server, ServerError, Unreachable
from relax_diffusion.engine import ImageEngine
from relax_diffusion.rollout import ImageRequest, Rollout

BUCKET_BYTES = 2**28
POLL_SECONDS = 0.1


class ServerPool(ImageEngine):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._ranks = job, job.ranks
        self._background, self._held = Background("image servers"), AsyncExitStack()
        self._processes: dict[str, Running] = {}
        self._turns = count(job.ranks.rank, job.ranks.size)
        try:
            token, urls = self._ranks.on_first(lambda: self._background.wait(self._launch()))
            self._servers = self._background.call(lambda: [self._connect(url, token) for url in urls])
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def program(self, token: str) -> Program:
        """A server that answers /health once it is ready, and does nothing for a caller without `token`."""

    @abstractmethod
    async def sample(self, server: Server, request: ImageRequest) -> Rollout: ...

    def queue(self, request: ImageRequest) -> Future[Rollout]:
        return self._background.start(self.sample(self._servers[next(self._turns) % len(self._servers)], request))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with super().paused():
            self._ranks.gather([])  # The other ranks' requests are finished too.
            with self._ranks.failing_together():
                yield

    def close(self) -> None:
        self._background.wait(self._held.aclose())
        self._background.close()

    def _buckets(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """In host memory, on the first rank. The others only help to gather each weight."""
        bucket: dict[str, Tensor] = {}
        for name, tensor in weights:
            if self._ranks.is_first:
                bucket[name] = tensor.cpu()
            if sum(held.nbytes for held in bucket.values()) > BUCKET_BYTES:
                yield bucket
                bucket = {}
        if bucket:
            yield bucket

    def _tell_all(self, route: str, body: bytes) -> None:
        if self._ranks.is_first:
            for call in [self._background.start(self._ask(server, route, body)) for server in self._servers]:
                call.result()

    async def _ask(self, server: Server, route: str, body: bytes) -> bytes:
        try:
            return await server.within(self._job.config.run.timeout, server.ask("POST", route, body))
        except ServerError as error:
            log = await self._processes[server.url].log_tail() if server.url in self._processes else ""
            raise RunError(server.without_key(f"An image server failed. {error}\n{log}".strip())) from None

    def _connect(self, url: str, token: str) -> Server:
        server = Server(url, token)
        self._held.push_async_callback(server.close)
        self._held.callback(server.lose, ServerError("The engine is closed."))
        return server

    async def _launch(self) -> tuple[str, list[str]]:
        job, token = self._job, secrets.token_hex()
        program, demand = self.program(token), job.demands[job.engine_key]
        try:
            for index in range(demand.servers):
                process = await self._held.enter_async_context(job.launcher.running(job, demand, index, program))
                self._processes[process.url] = process
            for url, process in self._processes.items():
                server = self._connect(url, token)
                await server.within(job.config.run.timeout, _until_ready(server, process))
        except ServerError as error:
            raise RunError(f"An image server did not start. {error}".replace(token, "***")) from None
        return token, list(self._processes)


async def _until_ready(server: Server, process: Running) -> None:
    while not await process.has_ended():
        try:
            await server.ask("GET", "/health")
            return
        except Unreachable:
            await asyncio.sleep(POLL_SECONDS)
    raise ServerError(await process.log_tail())
