"""Records the experts that a model's routers choose, or makes them choose given ones."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from relax_core.interfaces.bridge import Experts, LanguageModel
from relax_core.modeling.compiling import varies

TOP_K = (torch.topk, Tensor.topk)


def replayed(scores: Tensor, own: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """What `topk` would return had it picked the `given` experts. Where those are -1, the router's `own` stay."""
    chosen = torch.where(given < 0, own, given)
    return scores.gather(-1, chosen), chosen


class Choice(TorchFunctionMode):
    """Stands in for a router's `topk`. The rest is the router's own code, so it weighs the experts, and it learns."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.given: Tensor | None = None  # [tokens, top_k], with -1 where the router chooses
        self.chosen = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A router may first pick among groups of experts, which are fewer.
        if func not in TOP_K or args[0].shape[-1] != self._count:
            return result
        if self.given is None:
            self.chosen = result[1]
            return result
        return torch.return_types.topk(replayed(args[0], result[1], self.given.view_as(result[1])))


def choice_in(router: nn.Module, count: int) -> Choice:
    """From now on the router picks among its `count` experts through the `Choice`."""
    # By its class: were each router given a function of its own, each block would be compiled anew.
    router.__class__ = _choosing(type(router))  # type: ignore[arg-type]
    choice = vars(router)["choice"] = Choice(count)
    return choice


@cache
def _choosing(kind: Any) -> type:
    def forward(router: Any, *args: Any, **kwargs: Any) -> Any:
        with router.choice:
            return kind.forward(router, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


class Routing:
    """Only tensors on the device go in and out, so compiled blocks and CUDA graphs take it as any other layer."""

    def __init__(self, model: LanguageModel, experts: Experts) -> None:
        self.shape = (len(experts.layers), experts.top_k)
        self.dtype = torch.uint8 if experts.count <= 256 else torch.int16
        self._choices = [choice_in(router, experts.count) for router in model.routers()]

    def chosen(self) -> Tensor:
        """What the routers chose in the last forward pass, as [tokens, MoE layers, top_k]."""
        return torch.stack([choice.chosen.flatten(0, -2) for choice in self._choices], 1).to(self.dtype)

    def replay(self, experts: Tensor | None, ids: Tensor) -> None:
        """Until the next call, which must wait for the backward pass, send the tokens `ids` to `experts`."""
        if experts is None:
            experts = ids.new_full((ids.numel(), *self.shape), -1, dtype=torch.int16)
        for choice, given in zip(self._choices, experts.transpose(0, 1).contiguous(), strict=True):
            # Detached, so that the compiler sees plain tensors rather than views of a larger one.
            choice.given = varies(given.detach())
