"""Samples in processes of its own, which the launcher places. Every rank asks them, and the first sends weights."""

import asyncio
import json
import secrets
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from relax_core import RunError, UserError, option
from relax_core.config import Config
from relax_core.config_parser import dump_config
from relax_core.interfaces.backend import Learner
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.launcher import Demand, Running
from relax_core.interfaces.weight_sync import WeightSync
from relax_core.job import Job
from relax_core.serving.background import Background
from relax_core.serving.process import Program
from relax_core.serving.server import Server, ServerError, Unreachable
from relax_diffusion.engine import ImageEngine, ImageEngines
from relax_diffusion.rollout import ImageRequest, Rollout

TOKEN_VARIABLE = "RELAX_WORKER_TOKEN"
BUCKET_BYTES = 2**28
POLL_SECONDS = 0.1


@dataclass
class Workers(ImageEngines):
    workers: int = option(1, "Sampling processes, each with a GPU that no rank uses.", at_least=1)

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self.default_sync = "image_adapter" if job.config.model.lora.rank else "image_weights"
        if job.config.weight_sync.get("name") == "image_adapter" and not job.config.model.lora.rank:
            raise UserError("weight_sync.name=image_adapter needs model.lora.rank.")
        job.demands[job.engine_key] = Demand(job.engine_key, self.workers, gpus_each=1 if job.on_gpu else None)

    def start(self, job: Job, max_length: int = 0) -> ImageEngine:
        return WorkerPool(job)


@dataclass
class WorkerProgram(Program):
    config: str
    token: str

    def invocation(self, host: str, port: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        (config := folder / "config.yaml").write_text(self.config, encoding="utf-8")
        command = [sys.executable, "-m", "relax_diffusion.worker", str(config), host, str(port)]
        return command, {TOKEN_VARIABLE: self.token}


class WorkerPool(ImageEngine):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._ranks = job, job.ranks
        self._background, self._held = Background("image workers"), AsyncExitStack()
        self._processes: dict[str, Running] = {}
        self._turns = count(job.ranks.rank, job.ranks.size)
        try:
            token, urls = self._ranks.on_first(lambda: self._background.wait(self._launch()))
            self._servers = self._background.call(lambda: [self._connect(url, token) for url in urls])
        except BaseException:
            self.close()
            raise

    def queue(self, request: ImageRequest) -> Future[Rollout]:
        async def sample(server: Server) -> Rollout:
            return Rollout(**load(await self._ask(server, "/sample", json.dumps(asdict(request)).encode())))

        return self._background.start(sample(self._servers[next(self._turns) % len(self._servers)]))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with super().paused():
            self._ranks.gather([])  # The other ranks' requests are finished too.
            with self._ranks.failing_together():
                yield

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        bucket: dict[str, Tensor] = {}
        for name, tensor in weights:
            if self._ranks.is_first:
                bucket[name] = tensor.cpu()
            if sum(held.nbytes for held in bucket.values()) > BUCKET_BYTES:
                self._tell_all("/weights", bucket)
                bucket = {}
        self._tell_all(f"/weights?version={version}", bucket)

    def load_adapter(self, adapter: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._tell_all(f"/adapter?version={version}", dict(adapter))

    def close(self) -> None:
        self._background.wait(self._held.aclose())
        self._background.close()

    def _tell_all(self, route: str, tensors: dict[str, Tensor]) -> None:
        if self._ranks.is_first:
            body = save(tensors)
            for call in [self._background.start(self._ask(server, route, body)) for server in self._servers]:
                call.result()

    def _connect(self, url: str, token: str) -> Server:
        server = Server(url, token)
        self._held.push_async_callback(server.close)
        self._held.callback(server.lose, ServerError("The engine is closed."))
        return server

    async def _ask(self, server: Server, route: str, body: bytes) -> bytes:
        try:
            return await server.within(self._job.config.run.timeout, server.ask("POST", route, body))
        except ServerError as error:
            log = await self._processes[server.url].log_tail() if server.url in self._processes else ""
            raise RunError(f"An image worker failed. {error}\n{log}".strip()) from None

    async def _launch(self) -> tuple[str, list[str]]:
        job, token = self._job, secrets.token_hex()
        own = Config(**{name: getattr(job.config, name) for name in ("run", "model", "task", "bridge", "engine")})
        program, demand = WorkerProgram(dump_config(own), token), job.demands[job.engine_key]
        try:
            for index in range(demand.servers):
                process = await self._held.enter_async_context(job.launcher.running(job, demand, index, program))
                self._processes[process.url] = process
            for url, process in self._processes.items():
                server = self._connect(url, token)
                await server.within(job.config.run.timeout, _until_ready(server, process))
        except ServerError as error:
            raise RunError(f"An image worker did not start. {error}") from None
        return token, list(self._processes)


async def _until_ready(server: Server, process: Running) -> None:
    while not await process.has_ended():
        try:
            await server.ask("GET", "/ready")
            return
        except Unreachable:
            await asyncio.sleep(POLL_SECONDS)
    raise ServerError(await process.log_tail())


class AllWeights(WeightSync):
    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Workers):
            raise UserError("weight_sync.name: this strategy needs engine.name=image_workers.")

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        engine.load_weights(weights, version)


class AdapterAlone(AllWeights):
    def source(self, backend: Learner) -> Iterable[tuple[str, Tensor]]:
        return backend.adapter()

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        assert isinstance(engine, WorkerPool)
        engine.load_adapter(weights, version)
