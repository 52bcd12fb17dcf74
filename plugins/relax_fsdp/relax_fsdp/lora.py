"""LoRA adapters, on peft."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from relax_core import UserError
from relax_core.export.shards import save_tensors
from relax_core.interfaces.bridge import Model
from relax_core.job import Job
from relax_core.modeling.targets import target_layers

ADAPTER = "default"


class Adapters:
    def __init__(self, model: Model, job: Job) -> None:
        if model.trains_towers:
            raise UserError("With model.lora.rank only adapters are trained, so bridge.train_towers cannot be set.")
        settings = job.config.model.lora
        targets = target_layers(model, settings.targets)
        self._config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.scaled_alpha,
            target_modules=list(targets),
            fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in targets.values()),
            base_model_name_or_path=job.config.model.path,
            task_type="SEQ_CLS" if model.class_head else model.peft_task,
        )
        # Every rank must start from the same adapters.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(job.config.run.seed)
            inject_adapter_in_model(self._config, model.network, ADAPTER)
        # peft shortens the names to suffixes, which would also match a tower that was left out here.
        self._config.target_modules = list(targets)
        self._network = model.network
        self._whole_layers = [model.class_head] if model.class_head else []
        self._config.modules_to_save = self._whole_layers or None
        for name in self._whole_layers:
            model.network.get_submodule(name).requires_grad_(True)
        self._layers = {name: layer for name, layer in model.network.named_modules() if isinstance(layer, LoraLinear)}
        if sorted(self._layers) != sorted(targets) or any(layer.lora_variant for layer in self._layers.values()):
            raise UserError("model.lora.targets: peft did not adapt these as plain linear layers.")

    @contextmanager
    def off(self) -> Iterator[None]:
        # By scale, since peft's own switch also changes which parameters FSDP takes for trained.
        for layer in self._layers.values():
            layer.set_scale(ADAPTER, 0.0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(ADAPTER, 1.0)

    def merged(self, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The base's weights plus the adapters', as new tensors: the base itself never changes."""
        for name, parameter in self.base_weights().items():
            base = whole(parameter)
            yield name, self.added_to(base, name, whole).to(base.dtype) if self.adapts(name) else base

    def base_weights(self) -> dict[str, Tensor]:
        """Under the names that they had before peft wrapped their layers."""
        named = self._network.named_parameters()
        return {name.replace(".base_layer.", "."): parameter for name, parameter in named if ".lora_" not in name}

    def adapts(self, name: str) -> bool:
        return name.removesuffix(".weight") in self._layers

    def added_to(self, base: Tensor, name: str, whole: Callable[[Tensor], Tensor]) -> Tensor:
        """The weight `name` with its adapter's update, in float32."""
        layer = self._layers[name.removesuffix(".weight")]
        a, b = (whole(half[ADAPTER].weight).float() for half in (layer.lora_A, layer.lora_B))
        b, a = (a.T, b.T) if layer.fan_in_fan_out else (b, a)
        return base.float().addmm(b, a, alpha=layer.scaling[ADAPTER])

    def tensors(self, whole: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The adapters alone, under the names of a peft checkpoint."""
        weights = {name: self._network.get_parameter(f"{name}.weight") for name in self._whole_layers} | {
            f"{name}.{half}": getattr(layer, half)[ADAPTER].weight
            for name, layer in self._layers.items()
            for half in ("lora_A", "lora_B")
        }
        return {f"base_model.model.{name}.weight": whole(weight).cpu() for name, weight in weights.items()}

    def save(self, tensors: dict[str, Tensor], folder: Path) -> None:
        self._config.save_pretrained(str(folder))
        save_tensors(tensors, folder / "adapter_model.safetensors")
