"""The router and the experts of Megatron's mixture-of-experts layer, which moves the tokens between the ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from relax_megatron.layers import fused

# A grouped product needs rows of a multiple of 16 bytes.
ALIGNMENT = 8


class Router(TopKRouter):
    def gating(self, input: Tensor) -> Tensor:
        """As the sampler computes it, and not in float32 as megatron-core does."""
        return F.linear(input, self.weight).float()


class GroupedLinear(nn.Module):
    """A matrix for each of this rank's experts, applied to all their tokens in one product."""

    def __init__(self, experts: int, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = expert_parameter(torch.empty(experts, outputs, inputs, dtype=dtype))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, ends)


class Experts(nn.Module):
    def __init__(self, count: int, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        hidden, inner, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        self.linear_fc1 = GroupedLinear(count, hidden, 2 * inner, dtype)
        self.linear_fc2 = GroupedLinear(count, inner, hidden, dtype)
        self._activation = config.activation_func

    def forward(self, x: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        return self.linear_fc2(_gated(self.linear_fc1(x, ends), weights, self._activation), ends), None


@fused
def _gated(x: Tensor, weights: Tensor, activation: Any) -> Tensor:
    gate, up = x.chunk(2, -1)
    return (activation(gate) * up * weights[:, None]).to(x.dtype)


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`ends` says where each expert's rows of `x` end."""
    return F.grouped_mm(x, weight.mT, offs=ends)


def expert_parameter(values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values)
    vars(parameter)["allreduce"] = False  # Its gradient is summed only over the ranks that have the same experts.
    return parameter
