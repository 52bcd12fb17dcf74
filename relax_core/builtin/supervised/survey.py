"""Looks at the data before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile

import psutil

from relax_core.builtin.supervised.feed import read_through
from relax_core.builtin.supervised.rows import RowEncoder
from relax_core.builtin.supervised.splits import Address

# Training starts after this much of each file is tokenised, which takes seconds. A media part counts as its cost.
START_BYTES, MEDIA_BYTES = 2 * 2**20, 2**17
# Past this many rows, finding out that none has media takes longer than building the towers.
MEDIA_SCAN_ROWS = 100_000


@dataclass
class Findings:
    rows: int = 0
    kept: int = 0
    tokens: int = 0
    trained: int = 0
    overlong: int = 0
    first_overlong: str = ""


def tokenise_rows(rows: RowEncoder, *, reads_all: bool) -> Findings:
    """Raises for the first broken row."""
    found = Findings()
    for file in rows.splits.files():
        addresses = file if reads_all else _start_of(file, rows)
        workers = (psutil.cpu_count() or 1) // rows.ranks.size if reads_all else 0
        with read_through(rows, addresses, 256, None, min(workers, 16)) as parcels:
            for row in (row for parcel in parcels for row in parcel.rows):
                found.rows += 1
                found.kept += bool(row.samples)
                found.tokens += sum(len(sample.ids) for sample in row.samples)
                found.trained += sum(sample.steps for sample in row.samples)
                found.overlong += row.overlong
                found.first_overlong = found.first_overlong or (row.place if row.overlong else "")
    first = next(filter(None, rows.ranks.gather([found.first_overlong])), "")
    counts = rows.ranks.sum({name: value for name, value in vars(found).items() if isinstance(value, int)})
    return Findings(**counts, first_overlong=first)


def may_have_media(rows: RowEncoder) -> bool:
    if not rows.encoder.model.media:
        return False
    examples = (rows.task.read(*row) for row in rows.splits.stream(rows.splits.all()))
    has_media = (any(conversation.media for conversation in example.conversations) for example in examples)
    return sum(map(len, rows.splits.files())) > MEDIA_SCAN_ROWS or any(has_media)


def _start_of(file: Sequence[Address], rows: RowEncoder) -> list[Address]:
    first = list(islice(file, 10_000))
    costs = rows.splits.sizes(first)
    if rows.encoder.model.media:
        examples = (rows.task.read(*row) for row in rows.splits.stream(first))
        parts = (len(example.conversations[0].media) for example in examples)
        spent = accumulate(size + MEDIA_BYTES * count for size, count in zip(costs, parts, strict=True))
    else:
        spent = accumulate(costs)
    return first[: 1 + len(list(takewhile(lambda total: total < START_BYTES, spent)))]
