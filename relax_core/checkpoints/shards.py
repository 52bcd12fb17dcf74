"""Sharded tensors, planned and resharded by torch.distributed.checkpoint and stored as safetensors.

Its own file format is not used, since reading that runs pickles. A shard is stored as NAME@OFFSETS.
"""

import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.futures import Future

from relax_core.checkpoints.disk import Checksum, write_whole
from relax_core.ranks import Ranks

DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip
DTYPES_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}

Shapes = dict[str, list[int]]


class ShardCopy:
    """This rank's shards in host memory, which training leaves alone. The memory is reused by every `take`."""

    def __init__(self, tensors: dict[str, Tensor], ranks: Ranks) -> None:
        planner = _planner(tensors)
        plan = planner.create_local_plan()
        plans, metadata = planner.create_global_plan(ranks.gather([plan]))
        self.shapes: Shapes = {
            name: list(stored.size)
            for name, stored in metadata.state_dict_metadata.items()
            if isinstance(stored, dcp.TensorStorageMetadata)
        }
        self._device = ranks.device
        self._items = [item for item in plan.items if item.tensor_data and item.tensor_data.chunk.sizes.numel()]
        self._assigned = {_key(item.index) for item in plans[ranks.rank].items}
        self._buffers: dict[str, Tensor] = {}

    def allocate(self) -> None:
        """Fresh memory is slow to get, so any thread may do this ahead of the first `take`."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        for item in self._items:
            if (key := _key(item.index)) not in self._buffers and (data := item.tensor_data):
                self._buffers[key] = torch.zeros(data.chunk.sizes, dtype=data.properties.dtype, pin_memory=on_gpu)

    @torch.no_grad()
    def take(self, tensors: dict[str, Tensor]) -> None:
        planner, on_gpu = _planner(tensors), self._device.type == "cuda"
        self.allocate()
        for item in self._items:
            self._buffers[_key(item.index)].copy_(planner.lookup_object(item.index), non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.current_stream(self._device).synchronize()

    def write(self, path: Path, *, everything: bool = False) -> Checksum:
        """A shard that several ranks hold is written by one of them, unless `everything` is asked for."""
        shards = {key: shard for key, shard in self._buffers.items() if everything or key in self._assigned}
        return write_whole(path, _safetensors(shards))


class ShardReader(dcp.StorageReader):
    def __init__(self, files: Sequence[Path], shapes: Shapes) -> None:
        self._homes: dict[str, Path] = {}
        self._stored = {
            name: dcp.TensorStorageMetadata(TensorProperties(), torch.Size(shape), []) for name, shape in shapes.items()
        }
        for path in files:
            with safe_open(path, "pt") as file:
                for key in set(file.keys()) - self._homes.keys():
                    name, _, offsets = key.rpartition("@")
                    start, sizes = json.loads(f"[{offsets}]"), file.get_slice(key).get_shape()
                    self._stored[name].chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(sizes)))
                    self._stored[name].properties.dtype = DTYPES_BY_NAME[file.get_slice(key).get_dtype()]
                    self._homes[key] = path

    def incomplete(self) -> list[str]:
        """The tensors that lack shards. Loading would leave those parts as they are, and say nothing."""
        return [
            name
            for name, stored in self._stored.items()
            if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size)
        ]

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Each rank reads what it holds, and asks no other."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(dict(tensors), storage_reader=self, planner=planner, no_dist=True)

    def whole(self, name: str) -> Tensor:
        tensor = torch.empty(self._stored[name].size, dtype=self._stored[name].properties.dtype)
        self.load({name: tensor})
        return tensor

    def read_metadata(self) -> dcp.Metadata:
        return dcp.Metadata(dict(self._stored))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        with ExitStack() as stack:
            paths = {self._homes[_key(item.storage_index)] for item in plan.items}
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
            for item in plan.items:
                key = _key(item.storage_index)
                shard = files[self._homes[key]].get_tensor(key)
                for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                    shard = shard.narrow(dim, start, length)
                planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(shard))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def _planner(tensors: dict[str, Tensor]) -> dcp.DefaultSavePlanner:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(tensors)
    return planner


def _key(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


def _safetensors(shards: Mapping[str, Tensor]) -> Iterator[Any]:
    """The file in blocks, so that it is hashed as it is written. The widest types go first, to keep all aligned."""
    ordered = sorted(shards.items(), key=lambda pair: -pair[1].itemsize)
    entries, end = {}, 0
    for key, shard in ordered:
        entries[key] = {"dtype": DTYPES[shard.dtype], "shape": shard.shape, "data_offsets": [end, end + shard.nbytes]}
        end += shard.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for _, shard in ordered:
        yield shard.view(-1).view(torch.uint8).numpy()
