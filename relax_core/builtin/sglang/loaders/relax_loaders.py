"""Weight loaders that run inside an SGLang server, by its flag --custom-weight-loader. They import only torch.

Each gets one named tensor, whose name is a JSON description. The model's own `load_weights` does the sharding.
"""

import json
import math
import os
import socket
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def from_memory(model: Any, parcel: list[tuple[str, Tensor]]) -> None:
    """Load the weights that a trainer on this machine holds in shared memory."""
    about = json.loads(parcel[0][0])
    path, dtype = about["paths"][socket.gethostname()], getattr(torch, about["dtype"])
    flat = torch.from_file(path, shared=True, size=os.path.getsize(path) // dtype.itemsize, dtype=dtype)
    model.load_weights((name, flat[at : at + math.prod(shape)].view(shape)) for name, shape, at in about["weights"])


def from_deltas(model: Any, parcel: list[tuple[str, Tensor]]) -> None:
    """Overwrite the values that changed. Only the server's first rank is sent them."""
    about, data = json.loads(parcel[0][0]), parcel[0][1]
    if dist.is_initialized() and dist.get_world_size() > 1:
        data = data if dist.get_rank() == 0 else data.new_empty(about["bytes"])
        dist.broadcast(data, 0)
    before = _with_nan(model)
    model.load_weights(_decoded(about, data))
    if spoiled := _with_nan(model) - before:
        raise RuntimeError(f"weight_sync.name=delta cannot update {min(spoiled)}, which is not loaded by a plain copy.")


class Holed(Tensor):
    """A weight with NaN wherever it has not changed. Copying it leaves those places of the target as they are."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.copy_ or isinstance(args[0], Holed):
            return super().__torch_function__(func, types, args, kwargs)
        target, source = args[0], args[1].as_subclass(Tensor)
        source = source.to(target.device, target.dtype)
        return target.copy_(torch.where(source.isnan(), target, source))


def _decoded(about: dict[str, Any], data: Tensor) -> Iterator[tuple[str, Tensor]]:
    """`data` has the values of all weights, and then for each sparse one the gaps between its values' places."""
    dtype, total = getattr(torch, about["dtype"]), sum(count for _, _, count in about["weights"])
    values, gaps = data[: total * dtype.itemsize].view(dtype), data[total * dtype.itemsize :]
    for name, shape, count in about["weights"]:
        own, values = values[:count], values[count:]
        if count == math.prod(shape):
            yield name, own.view(shape)
        else:
            places, gaps = gaps[:count].cumsum(0, dtype=torch.int64), gaps[count:]
            yield (
                name,
                own.new_full(shape, math.nan).view(-1).index_copy_(0, places, own).view(shape).as_subclass(Holed),
            )


def _with_nan(model: Any) -> set[str]:
    return {name for name, weight in model.named_parameters() if weight.sum(dtype=torch.float32).isnan()}
