"""Float32 linear layers through oneDNN. On AMD with AVX-512 it is two to three times as fast as torch's MKL."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

IS_FASTER = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def speed_up_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On any device and in any precision."""
    if not (IS_FASTER and input.device.type == "cpu" and input.dtype == torch.float32 and input.numel()):
        return nn.functional.linear(input, weight, bias)
    product = _Product.apply if torch.is_grad_enabled() else _product
    output = product(input.reshape(-1, input.shape[-1]), weight).view(*input.shape[:-1], -1)
    return output if bias is None else output + bias


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return _product(d_out, weight.T) if for_rows else None, _product(d_out.T, rows.T) if for_weight else None
