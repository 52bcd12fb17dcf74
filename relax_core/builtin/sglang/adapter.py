"""Weight sync of the LoRA adapter alone. The servers keep the base, and apply the adapter to each request."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from relax_core import UserError
from relax_core.builtin.sglang.delivery import Delivery, Parcel, Weights, pickled, ranks_of
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.builtin.sglang.sync import ServerSync
from relax_core.interfaces.backend import Learner
from relax_core.modeling.targets import target_layers
from relax_core.serving.pool import Crew
from relax_core.serving.server import Refusal, Server

NAME, PREFIX = "relax", "base_model.model."
# SGLang leaves any other layer unadapted, without a word.
LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass
class Adapter(ServerSync):
    def check_servers(self, engines: Sglang) -> None:
        if not (rank := (job := engines.job).config.model.lora.rank):
            raise UserError("weight_sync.name=adapter needs model.lora.rank.")
        if outline := job.bridge.outline(job.model_path):
            _require_known(targets := target_layers(outline, job.config.model.lora.targets))
            layers = dict(outline.network.named_modules())
            # Where the keys serve as values, SGLang holds two copies of their matrix, and would adapt only one.
            if shared := [name for name in targets if name.replace(".k_proj", ".v_proj") not in layers]:
                raise UserError(
                    f"weight_sync.name=adapter cannot send {shared[0]}, which makes the values too. "
                    "Leave k_proj out of model.lora.targets, or use a strategy that merges the adapter."
                )
        engines.flags += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras-per-batch", "2"]
        engines.flags += ["--lora-target-modules", *LAYERS]

    def source(self, backend: Learner) -> Weights:
        return backend.adapter()

    def delivery(self, engine: SglangEngine) -> Delivery:
        return Adapters(engine)


class Adapters(Delivery):
    request_fields = {"lora_path": NAME}  # noqa: RUF012

    def __init__(self, engine: SglangEngine) -> None:
        self._layout, self._lora = engine.layout, engine.job.config.model.lora

    def pack(self, weights: Weights) -> Iterator[Parcel]:
        tensors = {name: weight.detach().to("cpu", self._layout.dtype, copy=True) for name, weight in weights}
        layers = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in tensors}
        _require_known(layers)
        targets = sorted({name.rpartition(".")[2] for name in layers})
        self._config = {
            "peft_type": "LORA",
            "r": self._lora.rank,
            "lora_alpha": self._lora.scaled_alpha,
            "target_modules": targets,
        }
        self._payload = pickled(tensors)
        yield from self.again()

    def again(self) -> list[Parcel]:
        return [partial(Crew.each, step=self._replace)]

    async def _replace(self, server: Server) -> None:
        with suppress(Refusal):  # A new server has none.
            await server.post("/unload_lora_adapter", lora_name=NAME)
        payloads = [self._payload] * ranks_of(server)
        await server.post(
            "/load_lora_adapter_from_tensors",
            lora_name=NAME,
            config_dict=self._config,
            serialized_named_tensors=payloads,
        )


def _require_known(layers: Iterable[str]) -> None:
    if others := sorted(name for name in layers if ".experts." in name or name.rpartition(".")[2] not in LAYERS):
        raise UserError(f"weight_sync.name=adapter cannot send {others[0]}. Use a strategy that merges the adapter.")
