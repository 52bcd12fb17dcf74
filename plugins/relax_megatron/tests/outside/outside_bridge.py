"""A bridge from another package, with a layer of its own: extra norms, two kinds of attention, and soft-capping."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerLayer
from relax_megatron.bridge import MegatronBridge
from relax_megatron.layers import ForestAttention, RmsNorm, rotated
from relax_megatron.sources import whole
from relax_megatron.stage import Stage
from torch import nn


class Layer(TransformerLayer):
    def __init__(self, config, **arguments):
        super().__init__(config, **arguments)
        self.after_attention, self.after_mlp = (
            RmsNorm(config, config.hidden_size, config.layernorm_epsilon) for _ in range(2)
        )
        self.scale = nn.Buffer(torch.empty(1))

    def forward(self, hidden, attention_mask):
        hidden = hidden + self.after_attention(self.self_attention(self.input_layernorm(hidden), attention_mask)[0])
        hidden = hidden + self.after_mlp(self.mlp(self.pre_mlp_layernorm(hidden))[0])
        return hidden * self.scale.to(hidden.dtype), None


class Attention(ForestAttention):
    def __init__(self, config, kind, **arguments):
        super().__init__(config, **arguments)
        self.kind, self.eps = kind, config.layernorm_epsilon

    def prepared(self, q, k, v, tokens):
        cos, sin = (table[0] for table in tokens.rotary[self.kind])
        return rotated(q, cos, sin), rotated(k, cos, sin), F.rms_norm(v, v.shape[-1:], eps=self.eps)


class Rotary(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, hidden, positions):
        return {kind: self.tables(hidden, positions, kind) for kind in self.tables.layer_types}


class ScaledEmbeddings(Stage):
    def embed(self, tokens):
        return super().embed(tokens) * self.config.hidden_size**0.5


class Alternating(MegatronBridge):
    qk_norm, stage = True, ScaledEmbeddings

    def sizes(self):
        gelu = partial(F.gelu, approximate="tanh")
        return super().sizes() | {"activation_func": gelu, "bias_activation_fusion": False, "softmax_scale": 1.0}

    def layer(self, number):
        return replace(super().layer(number), module=Layer)

    def core_attention(self, number):
        return partial(Attention, kind=self.config.layer_types[number], window=self.window(number))

    def rotary(self):
        return Rotary(super().rotary())

    def final_logits(self, logits):
        return torch.tanh(logits / self.config.final_logit_softcapping) * self.config.final_logit_softcapping

    def mlp_sources(self, number):
        return super().mlp_sources(number) | {
            "after_attention.weight": whole("post_attention_layernorm.weight"),
            "pre_mlp_layernorm.weight": whole("pre_feedforward_layernorm.weight"),
            "after_mlp.weight": whole("post_feedforward_layernorm.weight"),
            "scale": whole("layer_scalar"),
        }
