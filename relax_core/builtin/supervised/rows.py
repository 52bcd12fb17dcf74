"""Turns the rows of one batch into micro-batches. Data workers do this, so it uses no device and no other rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from relax_core import UserError
from relax_core.builtin.supervised.encoding import Encoder
from relax_core.builtin.supervised.splits import Address, Splits
from relax_core.modeling.packing import MicroBatch, Packing, deal
from relax_core.ranks import Ranks
from relax_core.samples import Sample

if TYPE_CHECKING:
    from relax_core.builtin.supervised.task import SupervisedTask


class EncodedRow(NamedTuple):
    address: Address
    place: str
    samples: list[Sample]  # none if the row is left out
    overlong: bool


@dataclass
class Parcel:
    """One rank's part of a batch. An error travels as a value, so that all ranks can stop with it."""

    rows: list[EncodedRow] = field(default_factory=list)
    micro_batches: list[MicroBatch] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class RowEncoder:
    task: SupervisedTask
    splits: Splits
    encoder: Encoder
    limit: int
    ranks: Ranks

    def encode(self, addresses: Sequence[Address]) -> Iterator[EncodedRow]:
        for address, (record, settings) in zip(addresses, self.splits.read(addresses), strict=True):
            example = self.task.read(record, settings)
            try:
                samples = self.task.samples(example, self.encoder)
            except UserError as error:
                raise record.error(str(error)) from error
            if not samples:
                raise record.error("none of its tokens would be trained.")
            overlong = any(len(sample.ids) > self.limit for sample in samples)
            samples = self.task.shorten(samples, self.limit) if overlong else samples
            yield EncodedRow(address, record.place, samples, overlong)

    def parcel(self, batch: Sequence[Address], packing: Packing | None) -> Parcel:
        """Rows are dealt by their bytes, which every rank knows without tokenising the others' rows."""
        try:
            share = deal(self.splits.sizes(batch), self.ranks.size)[self.ranks.rank]
            rows = list(self.encode([batch[index] for index in share]))
        except UserError as error:
            return Parcel(error=str(error))
        groups = [row.samples for row in rows if row.samples]
        return Parcel(rows, packing.balanced(groups) if packing and groups else [])
