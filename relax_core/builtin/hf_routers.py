"""Finds the routers of a transformers mixture of experts, and whether their choice can be replayed."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from relax_core.interfaces.bridge import Experts
from relax_core.modeling.routing import TOP_K

log = logging.getLogger(__name__)


def routers_in(blocks: Sequence[nn.Module]) -> dict[int, nn.Module]:
    """By the index of their block."""
    modules = ((index, module) for index, block in enumerate(blocks) for module in block.modules())
    return {index: module for index, module in modules if type(module).__name__.endswith("Router")}


def replayable_experts(blocks: Sequence[nn.Module], hidden_size: int) -> Experts | None:
    """Tries each router, on the meta device, since their settings go by many names."""
    if not (routers := routers_in(blocks)):
        return None
    try:
        ((top_k, count),) = {_last_pick(router, hidden_size) for router in routers.values()}
    except Exception:
        log.warning("This model's routing cannot be replayed, so in RL the trainer chooses experts of its own.")
        return None
    return Experts(tuple(routers), top_k, count)


def _last_pick(router: nn.Module, hidden_size: int) -> tuple[int, int]:
    hidden = next(router.parameters()).new_empty(2, hidden_size)
    biases = {name: hidden.new_empty(()) for name in inspect.signature(router.forward).parameters if "bias" in name}
    with _Picks() as picks:
        router(hidden, **biases)
    *groups, (top_k, count) = picks.sizes
    if any(among >= count for _, among in groups):
        raise NotImplementedError
    return top_k, count


class _Picks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[tuple[int, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in TOP_K:
            return result
        self.sizes.append((result[1].shape[-1], args[0].shape[-1]))
        # After a pick among groups the other groups' scores are masked, and would not do as a replayed expert's weight.
        return (None, result[1]) if len(self.sizes) > 1 else result
