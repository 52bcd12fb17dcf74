"""Which parts of transformers' weights a Megatron parameter is made of. Loading, saving and weight sync all read it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from relax_core.checkpoints.pieces import Offsets

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """Along `dim`, `length` slices of the weight `name` from `start` on lie in the parameter from `local` on."""

    name: str
    dim: int
    start: int
    local: int
    length: int


@dataclass(frozen=True)
class Source:
    """The weights `names`, joined along `dim` and cut evenly over the ranks. What lies past their end is padding.

    With `blocks`, each is first cut into so many, which are interleaved.
    """

    names: tuple[str, ...]
    dim: int | None = None
    blocks: int | None = None
    experts: bool = False  # cut over the expert-parallel ranks, not the tensor-parallel ones
    stored: tuple[str, ...] = ()

    def under(self, prefix: str) -> "Source":
        names, stored = (tuple(prefix + name for name in names) for names in (self.names, self.stored))
        return replace(self, names=names, stored=stored)

    def segments(self, shapes: Mapping[str, Shape], local: Sequence[int], rank: int, ranks: int) -> list[Segment]:
        """Of the part that `rank` holds, whose shape is `local`."""
        if self.dim is None:
            return [Segment(self.names[0], 0, 0, 0, local[0])]
        blocks = self.blocks or (ranks if len(self.names) > 1 else 1)
        segments, at = [], -rank * local[self.dim]
        for block in range(blocks):
            for name in self.names:
                length = shapes[name][self.dim] // blocks
                low, high = max(at, 0), min(at + length, local[self.dim])
                if low < high:
                    segments.append(Segment(name, self.dim, block * length + low - at, low, high - low))
                at += length
        return segments


def whole(name: str) -> Source:
    """Every tensor-parallel rank has all of it."""
    return Source((name,))


def by_output(*names: str, blocks: int | None = None) -> Source:
    """For a column-parallel layer or an embedding. By default a rank has its share of each weight, side by side."""
    return Source(names, 0, blocks)


def by_input(name: str) -> Source:
    """For a row-parallel layer."""
    return Source((name,), 1)


def by_expert(name: str, *stored: str) -> Source:
    """A weight whose first dimension counts experts.

    A checkpoint may instead hold each expert's matrix in pieces: `stored` names them, with {} for the expert's number.
    """
    return Source((name,), 0, experts=True, stored=stored)


def boxes_in(
    flat: Tensor, first: int, shape: Sequence[int], segments: Sequence[Segment]
) -> Iterator[tuple[str, Offsets, Tensor]]:
    """Views of `flat`, each with its weight and its place there. `flat` is a parameter's elements from `first` on."""
    runs = list(_runs(shape, first, first + len(flat)))
    for (offsets, sizes), run in zip(runs, flat.split([math.prod(sizes) for _, sizes in runs]), strict=True):
        for segment in segments:
            dim = segment.dim
            low = max(offsets[dim], segment.local)
            high = min(offsets[dim] + sizes[dim], segment.local + segment.length)
            if low < high:
                place = (*offsets[:dim], segment.start + low - segment.local, *offsets[dim + 1 :])
                yield segment.name, place, run.view(sizes).narrow(dim, low - offsets[dim], high - low)


def region(offsets: Offsets, sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def _runs(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Offsets, Shape]]:
    """The boxes that make up a range of the flattened tensor, in order."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            for offsets, sizes in _runs(shape[1:], within, min(row, stop - index * row)):
                yield (index, *offsets), (1, *sizes)
            start = (index + 1) * row
