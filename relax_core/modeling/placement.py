"""Puts a model on its device."""

import torch
from torch import nn


def place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Only parameters change precision: buffers such as rotary frequencies must keep theirs."""
    for parameter in module.parameters():
        # Always a copy, since a checkpoint's tensors are mapped from its file.
        parameter.data = parameter.data.to(device, dtype, copy=True)
    module.to(device)


def free_gpu_bytes() -> int:
    """What this process could still allocate."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
