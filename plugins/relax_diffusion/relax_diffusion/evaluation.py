"""Samples the held-out prompts without noisy steps and from fixed latents, scores them, and lays out a grid."""

import io
from collections.abc import Sequence
from itertools import batched
from typing import Any

from PIL import Image

from relax_core.interfaces.task import Report
from relax_core.ranks import Ranks
from relax_core.rewards.metrics import reward_metrics
from relax_diffusion.groups import GroupSampler, Order

PROMPTS_AT_ONCE = 64
GRID_PROMPTS, GRID_COLUMNS, GRID_CELL_PIXELS = 16, 8, 384


def summarise(records: Sequence[dict[str, Any]], ranks: Ranks) -> Report:
    records = sorted(ranks.gather(records), key=lambda record: record["group"])
    return Report(reward_metrics(records) | {"images": sum(len(record["replies"]) for record in records)}, records)


def evaluate(sampler: GroupSampler, orders: Sequence[Order], ranks: Ranks, version: int) -> Report:
    records, cells = [], []
    for some in batched(ranks.share(orders), PROMPTS_AT_ONCE):
        for group in (arrival() for arrival in sampler.submit(some, version, version)):
            records.append(group.record())
            for pixels in group.rollout.images[:GRID_COLUMNS] if group.order.visit < GRID_PROMPTS else ():
                (image := Image.fromarray(pixels.numpy())).thumbnail((GRID_CELL_PIXELS, GRID_CELL_PIXELS))
                cells.append((group.order.visit, image))
    report = summarise(records, ranks)
    report.metrics["rows"] = len(orders)
    if cells := sorted(ranks.gather_on_first(cells), key=lambda cell: cell[0]):
        report.picture = _grid([image for _, image in cells])
    return report


def _grid(images: Sequence[Image.Image]) -> bytes:
    (width, height), rows = images[0].size, list(batched(images, GRID_COLUMNS))
    grid = Image.new("RGB", (len(rows[0]) * width, len(rows) * height), "white")
    for down, row in enumerate(rows):
        for across, image in enumerate(row):
            grid.paste(image, (across * width, down * height))
    grid.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
