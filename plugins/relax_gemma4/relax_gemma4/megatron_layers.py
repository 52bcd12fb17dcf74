"""Gemma 4's decoder layer, from megatron-core's parts."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from relax_megatron.experts import Experts, Router
from relax_megatron.layers import ForestAttention, RmsNorm, fused, rotated, summed_over_tensor_ranks
from relax_megatron.tokens import Tokens
from torch import Tensor, nn


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@fused
def _unit_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def _norm(config: TransformerConfig) -> RmsNorm:
    return RmsNorm(config, config.hidden_size, config.layernorm_epsilon)


def _scales(count: int, config: TransformerConfig) -> nn.Parameter:
    summed_over_tensor_ranks(scales := nn.Parameter(torch.empty(count, dtype=config.params_dtype)))
    return scales


class Layer(TransformerLayer):
    """With a norm after each part as well as before it. Experts run beside the feed-forward layer."""

    def __init__(self, config: TransformerConfig, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        self.post_attention_layernorm, self.post_feedforward_layernorm = _norm(config), _norm(config)
        self.layer_scalar = nn.Buffer(torch.empty(1))
        if config.num_moe_experts:
            self.moe = Moe(config, layer_number=self.layer_number, pg_collection=arguments["pg_collection"])
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = _norm(config), _norm(config)

    def forward(self, hidden: Tensor, attention_mask: Tokens) -> tuple[Tensor, None]:
        attended, _ = self.self_attention(self.input_layernorm(hidden), attention_mask)
        hidden = hidden + self.post_attention_layernorm(attended)
        fed, _ = self.mlp(self.pre_mlp_layernorm(hidden))
        if self.config.num_moe_experts:
            fed = self.post_feedforward_layernorm_1(fed) + self.post_feedforward_layernorm_2(self.moe(hidden)[0])
        hidden = hidden + self.post_feedforward_layernorm(fed)
        return (hidden * self.layer_scalar).to(hidden.dtype), None


class Moe(MoELayer):
    """It takes the residual stream, which the router and the experts each normalise in their own way."""

    def __init__(self, config: TransformerConfig, **arguments: Any) -> None:
        super().__init__(config, MoESubmodules(experts=Experts, router=ScaledRouter), **arguments)
        self.norm, self.per_expert_scale = _norm(config), _scales(config.num_moe_experts, config)

    def preprocess(self, hidden: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().preprocess(self.norm(hidden), weights * self.per_expert_scale, *args, **kwargs)


class ScaledRouter(Router):
    def __init__(self, config: TransformerConfig, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        self.scale = _scales(config.hidden_size, config)

    def gating(self, input: Tensor) -> Tensor:
        return super().gating(_unit_norm(input, self.config.layernorm_epsilon) * self.scale * len(self.scale) ** -0.5)


class KeysAsValues(SelfAttention):
    """Its projection has no rows for values. They are the keys before their norm."""

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        mixed, _bias = self.linear_qkv(hidden)
        group, groups = self.pg_collection.tp, self.config.num_query_groups
        sharers = max(1, group.size() // groups)  # ranks that have the same key head, and a part of its queries each
        if sharers > 1:
            mixed = all_gather_last_dim_from_tensor_parallel_region(mixed, group)
            mixed = mixed.chunk(groups, -1)[group.rank() // sharers]
        heads = mixed.unflatten(-1, (self.num_query_groups_per_partition, -1, self.config.kv_channels))
        q, k = heads[..., :-1, :].flatten(2, 3), heads[..., -1, :]
        return self.q_layernorm(q.chunk(sharers, 2)[group.rank() % sharers]), self.k_layernorm(k), k


class Attention(ForestAttention):
    """Each kind of layer has its own rotary tables, and the values are normalised too."""

    def __init__(self, config: TransformerConfig, kind: str, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        self._kind, self._eps = kind, config.layernorm_epsilon

    def prepared(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        cos, sin = (table.squeeze(0) for table in tokens.rotary[self._kind])
        return rotated(q, cos, sin), rotated(k, cos, sin), _unit_norm(v, self._eps)


class Rotary(nn.Module):
    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, hidden: Tensor, positions: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        return {kind: self.tables(hidden, positions, kind) for kind in self.tables.layer_types}
