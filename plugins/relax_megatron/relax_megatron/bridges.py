"""The architectures that come with the backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import nn

from relax_megatron.bridge import MegatronBridge
from relax_megatron.experts import Experts, Router
from relax_megatron.sources import Source, by_expert, whole


class Llama(MegatronBridge):
    def window(self, number: int) -> int:
        return 0  # Some checkpoints' configs have a sliding_window, which transformers' Llama ignores.


class Qwen2(MegatronBridge):
    def sizes(self) -> dict[str, Any]:
        return super().sizes() | {"add_qkv_bias": True}

    def attention_sources(self, number: int) -> dict[str, Source]:
        return super().attention_sources(number) | {"self_attention.linear_qkv.bias": self.qkv(number, "bias")}


class Qwen3(MegatronBridge):
    qk_norm = True


class Qwen3Moe(Qwen3):
    def sizes(self) -> dict[str, Any]:
        return super().sizes() | {
            "num_moe_experts": self.config.num_experts,
            "moe_ffn_hidden_size": self.config.moe_intermediate_size,
            "moe_router_topk": self.config.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(self.config, "norm_topk_prob", True),
        }

    def mlp(self, number: int) -> Callable[..., nn.Module]:
        if not self._has_experts(number):
            return super().mlp(number)
        return partial(MoELayer, submodules=MoESubmodules(experts=Experts, router=Router))

    def mlp_sources(self, number: int) -> dict[str, Source]:
        if not self._has_experts(number):
            return super().mlp_sources(number)
        gate, up, down = (f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down"))
        return {
            "pre_mlp_layernorm.weight": whole("post_attention_layernorm.weight"),
            "mlp.router.weight": whole("mlp.gate.weight"),
            "mlp.experts.linear_fc1.weight": by_expert("mlp.experts.gate_up_proj", gate, up),
            "mlp.experts.linear_fc2.weight": by_expert("mlp.experts.down_proj", down),
        }

    def _has_experts(self, number: int) -> bool:
        return f"{self.prefix}layers.{number}.mlp.gate.weight" in self.shapes
