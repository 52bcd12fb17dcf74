"""Lets megatron-core run on a CPU, so that a layout can be tried on a laptop.

Its modules are given a stand-in for `torch` whose CUDA device is the CPU. Nothing else in the process sees it.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe import token_dispatcher
from torch import nn


class _Redirected:
    def __init__(self, module: object, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return create(*args, **kwargs | {"device": "cpu"})


def _on_host(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


_STREAM = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
_CUDA = _Redirected(
    torch.cuda, current_device=lambda: "cpu", Stream=lambda: _STREAM, current_stream=lambda: _STREAM, stream=nullcontext
)
_TORCH = _Redirected(torch, cuda=_CUDA, zeros=partial(_on_cpu, torch.zeros), tensor=partial(_on_cpu, torch.tensor))


def redirect_cuda() -> None:
    """Call it once the modules are imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host


def pass_as_cuda(model: nn.Module) -> None:
    """The distributed optimizer tells precisions apart by the name of a CUDA tensor's type."""
    for parameter in model.parameters():
        vars(parameter)["type"] = partial(str, parameter.type().replace("torch.", "torch.cuda."))
