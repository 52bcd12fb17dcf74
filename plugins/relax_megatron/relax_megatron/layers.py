"""The parts that Relax supplies to Megatron's layers."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import BackendSpecProvider, LocalSpecProvider
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, all_to_all
from megatron.core.transformer import TransformerConfig, TransformerLayer
from torch import Tensor, nn

from relax_core.modeling.compiling import compiled
from relax_core.modeling.cpu_linear import linear
from relax_megatron.tokens import Tokens, padded


def uses_transformer_engine() -> bool:
    return HAVE_TE and torch.cuda.is_available()


class Layer(TransformerLayer):
    def forward(self, hidden: Tensor, attention_mask: Tokens) -> tuple[Tensor, None]:
        """megatron-core's own also reads the layer's number, for its traces, so each layer would be compiled anew."""
        return self._forward_mlp(self._forward_attention(hidden, attention_mask)[0]), None


class _PlainIfUnsplit(nn.Module):
    """megatron-core's product cannot be compiled, and on one rank it has nothing to add."""

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.config.tensor_model_parallel_size > 1:
            return super().forward(x)
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return linear(x, self.weight, added), returned


class _ColumnLinear(_PlainIfUnsplit, ColumnParallelLinear):
    pass


class _RowLinear(_PlainIfUnsplit, RowParallelLinear):
    pass


class _OwnLinearLayers(LocalSpecProvider):
    def column_parallel_linear(self) -> type:
        return _ColumnLinear

    def row_parallel_linear(self) -> type:
        return _RowLinear


def linear_layers() -> BackendSpecProvider:
    if not uses_transformer_engine():
        return _OwnLinearLayers()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()


def fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One kernel on a GPU, also in a layer that is not compiled as a whole."""
    fast = cache(lambda: compiled(function))  # Not before the job has said whether it is deterministic.

    def call(x: Tensor, *args: Any) -> Tensor:
        return function(x, *args) if torch.compiler.is_compiling() or not x.is_cuda else fast()(x, *args)

    return call


@fused
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact = x.float()
    return weight * (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@fused
def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


class RmsNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype)), eps
        summed_over_tensor_ranks(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def summed_over_tensor_ranks(parameter: nn.Parameter) -> None:
    """For a parameter that each tensor-parallel rank has whole, but uses on only some tokens or heads."""
    vars(parameter)["sequence_parallel"] = True


class ForestAttention(nn.Module):
    """Rotates, and attends with the core's kernels, so shared prefixes are computed once in every layout.

    Context-parallel ranks trade their tokens for heads: each attends over the whole forest, with a few of the heads.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        softmax_scale: float | None,
        window: int = 0,
        softcap: float = 0.0,
        **_: Any,
    ) -> None:
        super().__init__()
        self._group = pg_collection.cp
        self._settings = (softmax_scale or config.kv_channels**-0.5, window, softcap)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, **_: Any) -> Tensor:
        """Each is [tokens, 1, heads, size]."""
        q, k, v = self.prepared(q.squeeze(1), k.squeeze(1), v.squeeze(1), tokens)
        attention = tokens.inputs.attention
        assert attention is not None
        if tokens.is_whole:
            return attention(self, q, k, v, *self._settings).flatten(1)[:, None]
        ranks = self._group.size()
        k, v = (x.repeat_interleave(ranks // math.gcd(ranks, x.shape[1]), 1) for x in (k, v))
        q, k, v = (self._for_heads(x)[: tokens.count] for x in (q, k, v))
        attended = all_to_all(self._group, padded(attention(self, q, k, v, *self._settings), tokens.padded))
        return attended.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)[:, None]

    def prepared(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        cos, sin = (table.squeeze(0) for table in tokens.rotary)
        return rotated(q, cos, sin), rotated(k, cos, sin), v

    def _for_heads(self, x: Tensor) -> Tensor:
        return all_to_all(self._group, x.unflatten(1, (self._group.size(), -1)).transpose(0, 1).flatten(0, 1))
