"""Weight sync of only the values that changed. In bfloat16, a small step leaves most as they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from relax_core.builtin.sglang.delivery import Delivery, Parcel, Weights, for_loader, in_session
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.layout import Layout, Snapshot
from relax_core.builtin.sglang.program import DELTA_LOADER
from relax_core.builtin.sglang.sync import ServerSync

PARCEL_BYTES = 64 * 2**20
# A gap between two places takes one byte, so every so many values one is sent, changed or not.
LONGEST_GAP = 255
BITS = {2: torch.int16, 4: torch.int32}


@dataclass
class Delta(ServerSync):
    def delivery(self, engine: SglangEngine) -> Delivery:
        return Deltas(engine.layout, from_base=engine.serves_base)


class Change(NamedTuple):
    name: str
    shape: torch.Size
    values: Tensor
    gaps: Tensor  # empty if `values` are all of the weight

    @classmethod
    def whole(cls, name: str, weight: Tensor) -> "Change":
        return cls(name, weight.shape, weight.flatten(), torch.empty(0, dtype=torch.uint8))


class Deltas(Delivery):
    def __init__(self, layout: Layout, *, from_base: bool) -> None:
        self._layout, self._from_base = layout, from_base
        self._snapshot: Snapshot | None = None

    def pack(self, weights: Weights) -> Iterator[Parcel]:
        if not self._snapshot:
            self._snapshot = Snapshot.private(self._layout)
            for name, weight in self._layout.stored(self._layout.base_weights()) if self._from_base else ():
                self._snapshot.keep(name, weight)
        changes = [record_change(self._snapshot, name, weight) for name, weight in self._layout.stored(weights)]
        yield from in_session(self._parcels(changes))

    def again(self) -> Iterator[Parcel]:
        assert self._snapshot
        return in_session(self._parcels(Change.whole(*each) for each in self._snapshot.weights.items()))

    def _parcels(self, changes: Iterable[Change]) -> Iterator[Parcel]:
        held: list[Change] = []
        size = 0
        for change in changes:
            if size >= PARCEL_BYTES:
                yield for_loader(DELTA_LOADER, *encoded(held))
                held, size = [], 0
            held.append(change)
            size += change.values.nbytes + change.gaps.nbytes
        yield for_loader(DELTA_LOADER, *encoded(held))


def record_change(snapshot: Snapshot, name: str, weight: Tensor) -> Change:
    """How `weight` differs from the snapshot's, which it then replaces. It is compared on its own device."""
    # Vectors are small, and some loaders compute with them. A weight with NaN would look unchanged there.
    if (old := snapshot.weights.get(name)) is not None and weight.ndim > 1:
        new, bits = weight.flatten(), BITS[weight.itemsize]
        changed = new.view(bits) != old.view(-1).to(new.device).view(bits)
        changed[::LONGEST_GAP] = True
        places = changed.nonzero().flatten()
        if len(places) * (weight.itemsize + 1) < weight.nbytes and not (values := new[places]).isnan().any():
            gaps = places.diff(prepend=places[:1]).to(torch.uint8).cpu()
            old.view(-1).index_copy_(0, gaps.cumsum(0, dtype=torch.int64), values := values.cpu())
            return Change(name, weight.shape, values, gaps)
    snapshot.keep(name, weight)
    return Change.whole(name, snapshot.weights[name])


def encoded(changes: list[Change]) -> tuple[dict[str, object], Tensor]:
    """What the loader `from_deltas` reads."""
    data = torch.cat([*(change.values.view(torch.uint8) for change in changes), *(change.gaps for change in changes)])
    weights = [(change.name, change.shape, len(change.values)) for change in changes]
    return {"dtype": str(changes[0].values.dtype).removeprefix("torch."), "weights": weights, "bytes": len(data)}, data
