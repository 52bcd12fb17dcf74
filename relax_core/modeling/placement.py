"""Puts a model on its device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# Larger micro-batches than these are no faster.
CPU_TOKENS, GPU_TOKENS = 2048, 16384
# The share of free GPU memory that activations may take. The rest is for the head and the engine.
ACTIVATION_SHARE = 0.35


def place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Only parameters change precision: buffers such as rotary frequencies must keep theirs."""
    for parameter in module.parameters():
        # Always a copy, since a checkpoint's tensors are mapped from its file.
        parameter.data = parameter.data.to(device, dtype, copy=True)
    module.to(device)


def free_gpu_bytes() -> int:
    """What this process could still allocate."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def fitting_tokens(bytes_per_token: float) -> int:
    """How many tokens a micro-batch on this GPU should have."""
    fitting = int(ACTIVATION_SHARE * free_gpu_bytes() / bytes_per_token)
    # A power of two, so that a little more or less free memory does not change the run.
    return min(GPU_TOKENS, 2 ** max(8, fitting.bit_length() - 1))


@contextmanager
def parked(tensors: Iterable[Tensor], zeros: Iterable[Tensor] = ()) -> Iterator[Callable[[Tensor], Tensor]]:
    """Free the GPU memory behind `tensors` and `zeros` within this block. They and their views are valid after it.

    Gives a function from any view of `tensors` to its copy on the host.
    """
    copies = {}
    for storage in {tensor.untyped_storage() for tensor in tensors}:
        copies[storage] = torch.empty(storage.size(), dtype=torch.uint8, pin_memory=True).untyped_storage()
        copies[storage].copy_(storage, non_blocking=True)
    sizes = {storage: storage.size() for storage in (*copies, *(tensor.untyped_storage() for tensor in zeros))}
    torch.cuda.synchronize()
    for storage in sizes:
        storage.resize_(0)
    torch.cuda.empty_cache()

    def on_host(view: Tensor) -> Tensor:
        copy = copies[view.untyped_storage()]
        return torch.empty(0, dtype=view.dtype).set_(copy, view.storage_offset(), view.shape, view.stride())

    try:
        yield on_host
    finally:
        for storage, size in sizes.items():
            storage.resize_(size)
            if storage in copies:
                storage.copy_(copies[storage], non_blocking=True)
            else:
                storage.fill_(0)  # type: ignore[attr-defined]
        torch.cuda.synchronize()
