"""Gemma 4 on the Megatron backend: its sizes, its layers, and where their weights lie in the checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from relax_megatron.bridge import MegatronBridge
from relax_megatron.sources import Source, by_expert, by_output, whole
from relax_megatron.stage import Stage
from relax_megatron.tokens import Tokens
from torch import Tensor, nn

from relax_core import UserError
from relax_gemma4.megatron_layers import Attention, KeysAsValues, Layer, Rotary, gelu
from relax_gemma4.model import DECODER, capped

# What these settings add would have to cross the pipeline's stages.
UNSUPPORTED = {
    "hidden_size_per_layer_input": "per-layer embeddings",
    "num_kv_shared_layers": "layers that reuse an earlier layer's keys and values",
}


class ScaledEmbeddings(Stage):
    def embed(self, tokens: Tokens) -> Tensor:
        hidden = super().embed(tokens)
        # The model was trained with the scale rounded to the compute precision.
        return hidden * torch.tensor(self.config.hidden_size**0.5, dtype=hidden.dtype)


class Gemma4(MegatronBridge):
    prefix, stage, qk_norm = DECODER, ScaledEmbeddings, True

    def check(self) -> None:
        super().check()
        for setting, feature in UNSUPPORTED.items():
            if getattr(self.config, setting):
                raise UserError(
                    f"model.path: the backend megatron runs no Gemma 4 with {feature} ({setting}), "
                    "such as E2B and E4B. backend.name=fsdp does."
                )
        if (activation := self.config.hidden_activation) != "gelu_pytorch_tanh":
            raise UserError(f"model.path: the backend megatron runs no Gemma 4 with hidden_activation={activation}.")

    def sizes(self) -> dict[str, Any]:
        sizes = super().sizes() | {"activation_func": gelu, "bias_activation_fusion": False, "softmax_scale": 1.0}
        if not self.config.enable_moe_block:
            return sizes
        return sizes | {
            "num_moe_experts": self.config.num_experts,
            "moe_ffn_hidden_size": self.config.moe_intermediate_size,
            "moe_router_topk": self.config.top_k_experts,
        }

    def layer(self, number: int) -> ModuleSpec:
        return replace(super().layer(number), module=Layer)

    def attention(self, number: int) -> ModuleSpec:
        spec = super().attention(number)
        if self._has_values(number):
            return spec
        sizes, linear = self.layer_sizes(number), spec.submodules.linear_qkv

        def without_values(inputs: int, outputs: int, **arguments: Any) -> nn.Module:
            return linear(inputs, outputs - sizes["num_query_groups"] * sizes["kv_channels"], **arguments)

        return ModuleSpec(KeysAsValues, submodules=replace(spec.submodules, linear_qkv=without_values))

    def core_attention(self, number: int) -> Callable[..., Attention]:
        return partial(Attention, kind=self.config.layer_types[number], window=self.window(number))

    def rotary(self) -> nn.Module:
        return Rotary(super().rotary())

    def final_logits(self, logits: Tensor) -> Tensor:
        return capped(logits, self.config)

    def qkv(self, number: int, kind: str) -> Source:
        source = super().qkv(number, kind)
        return source if self._has_values(number) else by_output(*source.names[:2], blocks=source.blocks)

    def mlp_sources(self, number: int) -> dict[str, Source]:
        alike = ["post_attention_layernorm.weight", "post_feedforward_layernorm.weight", "layer_scalar"]
        sources = super().mlp_sources(number) | {"pre_mlp_layernorm.weight": whole("pre_feedforward_layernorm.weight")}
        if self.config.enable_moe_block:
            alike += ["post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight"]
            sources |= {
                "moe.norm.weight": whole("pre_feedforward_layernorm_2.weight"),
                "moe.per_expert_scale": whole("router.per_expert_scale"),
                "moe.router.scale": whole("router.scale"),
                "moe.router.weight": whole("router.proj.weight"),
                "moe.experts.linear_fc1.weight": by_expert("experts.gate_up_proj"),
                "moe.experts.linear_fc2.weight": by_expert("experts.down_proj"),
            }
        return sources | {name: whole(name) for name in alike}

    def leaves_out(self, name: str) -> bool:
        return not name.startswith((DECODER, "lm_head."))

    def _has_values(self, number: int) -> bool:
        return f"{DECODER}layers.{number}.self_attn.v_proj.weight" in self.shapes
