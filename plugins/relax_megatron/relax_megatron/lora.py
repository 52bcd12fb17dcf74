"""LoRA adapters by transformers' names, whatever the layout: how they start, how they merge, and peft's files."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from relax_core import UserError
from relax_core.export.shards import save_tensors
from relax_core.job import Job
from relax_core.modeling.targets import target_layers
from relax_megatron.bridge import MegatronBridge
from relax_megatron.sources import Shape

EXPERTS = "experts"
PEFT_PREFIX = "base_model.model."
Read = Callable[[str], Tensor]


class Adapters:
    """An expert's weight [experts, outputs, inputs] has an adapter for each expert."""

    def __init__(self, job: Job, bridge: MegatronBridge) -> None:
        settings, self._job = job.config.model.lora, job
        if bridge.outline.trains_towers:
            raise UserError("With model.lora.rank only adapters are trained, so bridge.train_towers cannot be set.")
        self._rank, self._alpha = settings.rank, settings.scaled_alpha
        self.scale = self._alpha / self._rank
        wanted = [target for target in settings.targets if target != EXPERTS]
        self._layers = list(target_layers(bridge.outline, wanted)) if wanted or not settings.targets else []
        self._experts = []
        if EXPERTS in settings.targets:
            held = {source.names[0] for source in bridge.sources().values() if source.experts}
            if not (experts := [name for name in bridge.weight_names if name in held]):
                raise UserError(f"model.lora.targets names {EXPERTS}, but the model has none.")
            self._experts = experts
        self._class_head = bridge.outline.class_head
        self._halves = {f"{layer}.weight": layer for layer in self._layers} | {name: name for name in self._experts}
        self.shapes: dict[str, Shape] = {}
        for name in self._halves:
            *experts_count, outputs, inputs = bridge.shapes[name]
            a, b = self.halves(name)
            self.shapes |= {a: (*experts_count, self._rank, inputs), b: (*experts_count, outputs, self._rank)}

    @contextmanager
    def off(self) -> Iterator[None]:
        scale, self.scale = self.scale, 0.0
        try:
            yield
        finally:
            self.scale = scale

    def adapts(self, name: str) -> bool:
        return name in self._halves

    def halves(self, name: str) -> tuple[str, str]:
        """The names of a weight's adapter, which are those that it has in peft."""
        return f"{self._halves[name]}.lora_A.default.weight", f"{self._halves[name]}.lora_B.default.weight"

    def initial(self, name: str) -> Tensor:
        shape = self.shapes[name]
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = np.random.default_rng([self._job.config.run.seed, zlib.crc32(name.encode())])
        return torch.from_numpy(generator.uniform(-1, 1, shape) / math.sqrt(shape[-1])).float()

    def merged(self, name: str, base: Tensor, read: Read) -> Tensor:
        """A new tensor in float32, or `base` itself if it has no adapter."""
        if not self.adapts(name):
            return base
        a, b = (read(half).float() for half in self.halves(name))
        return torch.add(base.float(), b @ a, alpha=self.scale)

    def in_peft_form(self, read: Read) -> Iterator[tuple[str, Tensor]]:
        if self._class_head:
            yield f"{PEFT_PREFIX}{self._class_head}.weight", read(f"{self._class_head}.weight")
        for name, owner in self._halves.items():
            a, b = (read(half) for half in self.halves(name))
            if name in self._experts:
                # peft joins the experts' adapters, and wraps their module once for each of its weights.
                module = name.rpartition(".")[0]
                later = [other for other in self._experts[self._experts.index(name) + 1 :] if other.startswith(module)]
                owner, a, b = module + ".base_layer" * len(later), a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            yield f"{PEFT_PREFIX}{owner}.lora_A.weight", a
            yield f"{PEFT_PREFIX}{owner}.lora_B.weight", b.contiguous()

    def write(self, read: Read, folder: Path) -> None:
        """Every rank calls this."""
        is_first = self._job.ranks.is_first
        tensors = {name: tensor.cpu() for name, tensor in self.in_peft_form(read) if is_first}
        if is_first:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "adapter_config.json").write_text(json.dumps(self._peft_config(), indent=2) + "\n")
            save_tensors(tensors, folder / "adapter_model.safetensors")

    def _peft_config(self) -> dict[str, object]:
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self._class_head else "CAUSAL_LM",
            "base_model_name_or_path": self._job.config.model.path,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "target_modules": self._layers,
            "target_parameters": self._experts or None,
            "modules_to_save": [self._class_head] if self._class_head else None,
        }


def adapters_of(job: Job, bridge: MegatronBridge) -> Adapters | None:
    return Adapters(job, bridge) if job.config.model.lora.rank else None
