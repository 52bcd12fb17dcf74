"""Compiles a function once for every token count."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_leaves

from relax_core.interfaces.bridge import Model

# Blocks of one class share their compiled variants: decode, prefill, training and reference, for each kind of layer.
MAX_VARIANTS = 64


def varies(tensor: Tensor, dim: int = 0) -> Tensor:
    """Tell the compiler that this dimension changes from call to call."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def mark_tokens(tensors: Any) -> None:
    """In each of these nested tensors, the first dimension above 1 counts tokens and may vary."""
    for leaf in tree_leaves(tensors):
        if isinstance(leaf, Tensor) and leaf.numel() > 1:
            varies(leaf, next(dim for dim, size in enumerate(leaf.shape) if size > 1))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the arguments' counts of tokens may vary."""
    # Otherwise a norm's backward pass is fused only at some token counts, and compiled again at each of the others.
    options = {"triton.mix_order_reduction_non_strict_mode": True}
    # The compiler's settings belong to a thread, and an engine calls from its own.
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    fast = torch.compile(function, dynamic=False, options=options)  # type: ignore[arg-type]

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch._dynamo.config.recompile_limit < MAX_VARIANTS:
            torch._dynamo.config.recompile_limit = MAX_VARIANTS
        mark_tokens((args, kwargs))
        return fast(*args, **kwargs)

    return call


def compile_blocks(model: Model) -> None:
    if model.can_compile:
        for block in model.blocks():
            block.forward = compiled(block.forward)
