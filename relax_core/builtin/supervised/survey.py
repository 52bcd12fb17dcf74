"""Looks at the data before any model loads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile

import psutil

from relax_core import UserError
from relax_core.builtin.supervised.feed import read_through
from relax_core.builtin.supervised.rows import RowEncoder
from relax_core.builtin.supervised.splits import Address

# Training starts after this much of each file is tokenised, which takes seconds. A media part counts as its cost.
START_BYTES, MEDIA_BYTES = 2 * 2**20, 2**17
# Past this many rows, finding out that none has media takes longer than building the towers.
MEDIA_SCAN_ROWS = 100_000
MAX_WORKERS = 16


@dataclass
class Findings:
    rows: int = 0
    kept: int = 0
    tokens: int = 0
    trained: int = 0
    overlong: int = 0
    first_overlong: str = ""


def tokenise_rows(rows: RowEncoder, *, reads_all: bool) -> Findings:
    """Raises for the first broken row, and for a training source or a held-out set of which nothing is left."""
    parts = [(part, "trained") for part in rows.splits.train.values()] + [(rows.splits.held_out, "measured")]
    counts: Counter[str] = Counter()
    first_overlong = ""
    for part, use in parts:
        if not part:
            continue
        found, first = _tokenised(part if reads_all else _start_of(part, rows), rows, in_workers=reads_all)
        if not found["kept"]:
            raise UserError(
                f"All {found['rows']} rows that were read from {first} on are over {rows.limit} tokens "
                f"(task.max_tokens), so nothing would be {use} there."
            )
        counts.update(found)
        first_overlong = first_overlong or first
    return Findings(**counts, first_overlong=first_overlong)


def _tokenised(addresses: Sequence[Address], rows: RowEncoder, *, in_workers: bool) -> tuple[Counter[str], str]:
    """The counts over all ranks, and the place of the first overlong row."""
    counts: Counter[str] = Counter()
    overlong: list[tuple[Address, str]] = []
    workers = min((psutil.cpu_count() or 1) // rows.ranks.size, MAX_WORKERS) if in_workers else 0
    with read_through(rows, addresses, 256, None, workers) as parcels:
        for row in (row for parcel in parcels for row in parcel.rows):
            tokens, trained = sum(len(s.ids) for s in row.samples), sum(s.steps for s in row.samples)
            counts.update(
                rows=1, kept=int(bool(row.samples)), tokens=tokens, trained=trained, overlong=int(row.overlong)
            )
            if row.overlong and not overlong:
                overlong.append((row.address, row.place))
    overlong = rows.ranks.gather(overlong)
    return rows.ranks.sum(counts), min(overlong)[1] if overlong else ""


def may_have_media(rows: RowEncoder) -> bool:
    if not rows.encoder.model.media:
        return False
    examples = (rows.task.read(*row) for row in rows.splits.stream(rows.splits.all()))
    has_media = (any(conversation.media for conversation in example.conversations) for example in examples)
    return rows.splits.rows > MEDIA_SCAN_ROWS or any(has_media)


def _start_of(part: Sequence[Address], rows: RowEncoder) -> list[Address]:
    first = list(islice(part, 10_000))
    costs = rows.splits.sizes(first)
    if rows.encoder.model.media:
        examples = (rows.task.read(*row) for row in rows.splits.stream(first))
        parts = (len(example.conversations[0].media) for example in examples)
        spent = accumulate(size + MEDIA_BYTES * count for size, count in zip(costs, parts, strict=True))
    else:
        spent = accumulate(costs)
    return first[: 1 + len(list(takewhile(lambda total: total < START_BYTES, spent)))]
