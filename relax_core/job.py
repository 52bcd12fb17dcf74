"""A config joined with what it refers to: the plugins, the processes and the model's files."""

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch

from relax_core.config import Config, ModelConfig
from relax_core.config_parser import build
from relax_core.determinism import choose_gpu_kernels
from relax_core.errors import UserError
from relax_core.interfaces.backend import BackendFactory
from relax_core.interfaces.bridge import (
    Classes,
    LanguageModel,
    MediaSettings,
    ModelBridge,
    ModelInfo,
    read_model_config,
)
from relax_core.interfaces.dialect import LossMaskDialect
from relax_core.interfaces.engine import Service
from relax_core.interfaces.launcher import Demand, Launcher
from relax_core.interfaces.task import Task
from relax_core.ranks import Ranks
from relax_core.registry import Registry
from relax_core.storage import cache, s3


class Job:
    """Building a job loads no weights. It writes the defaults it picks back into `config`."""

    def __init__(self, config: Config, registry: Registry | None = None) -> None:
        self.config = config
        self.registry = registry or Registry()
        self.ranks = Ranks.from_environment(timedelta(seconds=config.run.timeout))
        self.device = self.ranks.device
        self.on_gpu = self.device.type == "cuda"
        self.dtype: torch.dtype = getattr(torch, config.model.dtype or ("bfloat16" if self.on_gpu else "float32"))
        self.compiles = self.on_gpu and config.model.compile
        self.deterministic = not self.on_gpu if config.run.deterministic is None else config.run.deterministic
        if self.on_gpu:
            choose_gpu_kernels(repeatable=self.deterministic)
        # A task whose data has media sets this before any model loads. Without it, no tower is built.
        self.uses_media = False
        # A task sets this if engines must report the experts that they chose, for the policy to train with.
        self.replays_routing = False
        # Set when the model is loaded as a classifier. Checkpoints record both, so that an export needs no data.
        self.classes: Classes | None = None
        # A backend sets this if every shard is on several ranks. Those that survive a failure then save the run.
        self.has_replicas = False
        # A task sets this if its reference is not the model that the job starts from.
        self.reference_path: str | None = None
        # `relax check` sets this. A launcher then reserves nothing.
        self.is_check = False
        # The config section of this job's engine.
        self.engine_key = "engine"
        # The pools of servers that the run will start, by their sections. An engine's `prepare` adds its own.
        self.demands: dict[str, Demand] = {}
        # The running engines and scorers that take turns with the trainer on its GPUs. Each adds itself.
        self.colocated: list[Service] = []

    def component(self, kind: str, default: str | None = None) -> Any:
        """The component that the config's section `kind` names; None if neither it nor `default` names one."""
        section = dict(getattr(self.config, kind))
        name = section.pop("name", None) or default
        if name is None:
            if section:
                raise UserError(f"{kind}.name is required, since {kind}.{next(iter(section))} is set.")
            return None
        built = self.build(kind, str(name), section, key=kind)
        setattr(self.config, kind, {"name": name, **dataclasses.asdict(built)})
        return built

    def build(self, kind: str, name: str, options: Mapping[str, Any], *, key: str) -> Any:
        return build(self.registry, kind, name, options, key=key)

    @cached_property
    def task(self) -> Task:
        if not self.config.task.get("name") and (keys := sorted(self.config.task.keys() - {"name"})):
            raise UserError(f"task.{keys[0]} is set, but the default task, rl, has no settings. Set task.name.")
        return self.component("task", "rl")

    @property
    def planned_ranks(self) -> int:
        """How many ranks train. `relax check` runs on one, whatever run.ranks says. `relax serve` has none."""
        ranks = self.config.run.ranks
        return self.ranks.size if self.ranks.size > 1 else 1 if ranks is None else ranks

    @cached_property
    def backend(self) -> BackendFactory:
        factory: BackendFactory = self.component("backend", self.default_backend)
        factory.prepare(self)
        return factory

    @cached_property
    def launcher(self) -> Launcher:
        return self.component("launcher", "local")

    @property
    def default_backend(self) -> str:
        installed = self.registry.names("backend")
        return installed[0] if len(installed) == 1 and not self.registry.broken else "fsdp"

    @cached_property
    def model_path(self) -> str:
        """What a bridge opens: model.path, or its local copy if that is on S3."""
        path = self.config.model.path
        return str(cache.local_model(path)) if s3.is_s3(path) else path

    @cached_property
    def bridge(self) -> ModelBridge:
        stored = read_model_config(self.model_path)
        # No bridge reads every pipeline, as `hf` does every language model.
        has_own = "_class_name" in stored or stored.get("model_type") in self.registry.names("bridge")
        bridge: ModelBridge = self.component("bridge", stored.get("model_type", "hf") if has_own else "hf")
        if bridge.makes != self.task.makes:
            raise UserError(
                f"model.path: {self.config.model.path} makes {bridge.makes}, but the task "
                f"{self.config.task['name']} trains a model that makes {self.task.makes}. Set task.name."
            )
        return bridge

    @cached_property
    def model(self) -> ModelInfo:
        info, data = self.bridge.inspect(self.model_path), self.config.data
        settings = MediaSettings(data.min_pixels, data.max_pixels, self.dtype)
        return dataclasses.replace(info, media=info.media.configured(settings)) if info.media else info

    def load_model(self) -> LanguageModel:
        """A new copy, which has towers only if the data has media."""
        return (self.bridge.load_with_media if self.uses_media else self.bridge.load)(self.model_path)

    def for_reference(self) -> "Job":
        """The job whose model is this one's reference."""
        if not self.reference_path:
            return self
        model = dataclasses.replace(self.config.model, path=self.reference_path)
        job = Job(dataclasses.replace(self.config, model=model), self.registry)
        job.uses_media = self.uses_media
        return job

    def for_model(self, path: str, engine_key: str) -> "Job":
        """A job that serves another model in the same run, such as a judge, by the engine in section `engine_key`."""
        config = Config(
            run=self.config.run, model=ModelConfig(path, self.config.model.dtype, self.config.model.compile)
        )
        job = Job(config, self.registry)
        job.engine_key, job.launcher, job.demands, job.colocated = (
            engine_key,
            self.launcher,
            self.demands,
            self.colocated,
        )
        return job

    def model_form(self) -> dict[str, Any]:
        """As JSON: what the data and the device, rather than the config, decided about the model."""
        classes = dataclasses.asdict(self.classes) if self.classes else None
        return {"dtype": str(self.dtype).removeprefix("torch."), "uses_media": self.uses_media, "classes": classes}

    @cached_property
    def dialect(self) -> LossMaskDialect | None:
        """The dialect that the config names, else the one of highest priority that recognises the chat template."""
        if self.config.dialect.get("name"):
            return self.component("dialect")
        tokenizer, priorities = self.model.tokenizer, {}
        for name in sorted(self.registry.names("dialect")):
            try:
                candidate = self.build("dialect", name, {}, key="dialect")
                if candidate.recognises(tokenizer):
                    priorities[name] = candidate.priority
            except UserError:
                continue  # A broken plugin stops only the runs that name it.
        return self.component("dialect", max(priorities, key=priorities.__getitem__)) if priorities else None

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that finish a reply."""
        closing = self.dialect.closing_ids(self.model.tokenizer) if self.dialect else ()
        return self.model.eos_ids.union(closing)
