"""A tensor of which a rank holds any number of boxes, in the form that torch.distributed.checkpoint plans with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

Offsets = tuple[int, ...]


class Pieces(Tensor):
    """It has the whole tensor's shape and no data of its own. Ranks that hold the same part must cut it alike."""

    boxes: dict[Offsets, Tensor]

    def __new__(cls, shape: Sequence[int], boxes: dict[Offsets, Tensor]) -> "Pieces":
        first = next(iter(boxes.values()))
        pieces = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        pieces.boxes = boxes
        return pieces

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"Pieces can be saved and restored, but {func} needs a whole tensor.")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(offsets), box.shape) for offsets, box in self.boxes.items()]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.boxes[tuple(index.offset or ())]
