"""Refuses a layout that cannot run, and starts the backend."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from relax_core import UserError
from relax_core.errors import describe
from relax_core.interfaces.backend import Backend, BackendFactory
from relax_core.interfaces.bridge import LanguageModel
from relax_core.job import Job
from relax_core.modeling.heads import Head
from relax_megatron.backend import MegatronBackend
from relax_megatron.bridge import MegatronBridge, bridge_of
from relax_megatron.experts import ALIGNMENT
from relax_megatron.export import export_model
from relax_megatron.layout import Settings
from relax_megatron.lora import adapters_of
from relax_megatron.model import transformer_config
from relax_megatron.mtp import mtp_of


@dataclass
class Megatron(Settings, BackendFactory):
    def prepare(self, job: Job) -> None:
        self._check_ranks(job.planned_ranks)
        bridge = bridge_of(job)
        self._check_model(bridge)
        try:
            transformer_config(job, self, bridge)
        except (ValueError, AssertionError) as error:
            raise UserError(f"model.path: megatron-core cannot build this model. {describe(error)}") from error
        adapters_of(job, bridge)
        mtp_of(job, bridge)

    def start(self, job: Job, head: Head, *, reference: bool = False) -> Backend:
        return MegatronBackend(self, job, head, reference)

    def export_saved(
        self, job: Job, model: LanguageModel, read: Callable[[str], Tensor], folder: Path, *, adapter: bool
    ) -> None:
        bridge = bridge_of(job, job.classes)
        adapters, base = adapters_of(job, bridge), dict(model.network.named_parameters())
        trained = {name for name, weight in base.items() if weight.requires_grad and not bridge.leaves_out(name)}
        trained = {*adapters.shapes, f"{model.class_head}.weight"} if adapters else trained
        if mtp := mtp_of(job, bridge):
            trained = {*mtp.shapes, *(() if mtp.settings.alone else trained)}

        def exact(name: str) -> Tensor:
            return read(f"weights/{name}") if name in trained else base[name].detach().to(job.dtype)

        if adapters and adapter:
            adapters.write(exact, folder)
        else:
            export_model(job, model, adapters, trained, exact, folder)
            if mtp:
                mtp.write(exact, folder)

    def _check_ranks(self, ranks: int) -> None:
        advice = f"does not divide the run's {ranks} rank{'s' * (ranks > 1)}. Change them, or run.ranks."
        if ranks % (size := self.tp * self.cp * self.pp):
            raise UserError(f"backend.tp={self.tp} x backend.cp={self.cp} x backend.pp={self.pp} = {size} {advice}")
        if ranks % (size := self.ep * self.pp):
            raise UserError(f"backend.ep={self.ep} x backend.pp={self.pp} = {size} {advice}")
        if self.interleave > 1 and self.pp == 1:
            raise UserError(f"backend.interleave={self.interleave} needs a pipeline, but backend.pp=1.")

    def _check_model(self, bridge: MegatronBridge) -> None:
        tp, layers = self.tp, bridge.config.num_hidden_layers
        stages = f"backend.pp={self.pp} x backend.interleave={self.interleave} = {self.stages} stages"
        if self.stages > layers:
            raise UserError(f"{stages} are more than the model's {layers} layers.")
        if (first := -(-layers // self.stages)) < (needed := bridge.first_stage_layers):
            raise UserError(f"{stages} give the first {first} of the model's layers, but its tower feeds {needed}.")
        for number in range(layers):
            sizes = bridge.sizes() | bridge.layer_sizes(number)
            heads, groups, width = sizes["num_attention_heads"], sizes["num_query_groups"], sizes["ffn_hidden_size"]
            experts = sizes.get("num_moe_experts")
            if heads % (size := tp * self.cp):
                split = f"backend.tp={tp} x backend.cp={self.cp} = {size}"
                raise UserError(f"{split} does not divide the model's {heads} attention heads.")
            if (groups % tp and tp % groups) or (heads + 2 * groups) * sizes["kv_channels"] % tp:
                raise UserError(
                    f"backend.tp={tp} neither divides the model's {groups} key-value heads nor splits them."
                )
            if width % tp:
                raise UserError(f"backend.tp={tp} does not divide the model's feed-forward width of {width}.")
            if self.ep > 1 and not experts:
                raise UserError(f"backend.ep={self.ep}, but the model has no experts.")
            if experts and experts % self.ep:
                raise UserError(f"backend.ep={self.ep} does not divide the model's {experts} experts.")
            if experts and (sizes["hidden_size"] % ALIGNMENT or sizes["moe_ffn_hidden_size"] % ALIGNMENT):
                raise UserError(f"model.path: the backend megatron needs experts' widths in multiples of {ALIGNMENT}.")
