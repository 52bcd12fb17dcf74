"""Samples in processes of its own, which the launcher places."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from relax_core import UserError, option
from relax_core.config import Config
from relax_core.config_parser import dump_config
from relax_core.interfaces.backend import Learner
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.launcher import Demand
from relax_core.interfaces.weight_sync import WeightSync
from relax_core.job import Job
from relax_core.serving.process import Program
from relax_core.serving.server import Server
from relax_diffusion.engine import ImageEngine, ImageEngines, SamplerEngines
from relax_diffusion.pool import ServerPool
from relax_diffusion.rollout import ImageRequest, Rollout

TOKEN_VARIABLE = "RELAX_WORKER_TOKEN"


@dataclass
class Workers(SamplerEngines):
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


class WorkerPool(ServerPool):
    def program(self, token: str) -> Program:
        own = {name: getattr(self._job.config, name) for name in ("run", "model", "task", "bridge", "engine")}
        return WorkerProgram(dump_config(Config(**own)), token)

    async def sample(self, server: Server, request: ImageRequest) -> Rollout:
        return Rollout(**load(await self._ask(server, "/sample", json.dumps(asdict(request)).encode())))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        for bucket in self._buckets(weights):
            self._tell_all("/weights", save(bucket))
        self._tell_all(f"/weights?version={version}", save({}))

    def load_adapter(self, adapter: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._tell_all(f"/adapter?version={version}", save(dict(adapter)))


class AllWeights(WeightSync):
    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, ImageEngines):
            raise UserError("weight_sync.name: this strategy needs an engine that samples images.")

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        engine.load_weights(weights, version)


class AdapterAlone(WeightSync):
    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Workers):
            raise UserError("weight_sync.name: this strategy needs engine.name=image_workers.")

    def source(self, backend: Learner) -> Iterable[tuple[str, Tensor]]:
        return backend.adapter()

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        assert isinstance(engine, WorkerPool)
        engine.load_adapter(weights, version)
