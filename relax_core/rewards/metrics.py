"""The means of a step's rewards."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from relax_core import RunError


def reward_metrics(records: Sequence[dict[str, Any]]) -> dict[str, float]:
    """From groups' records. Raises if most rewards failed, since the rest would mislead."""
    replies = [reply for record in records for reply in record["replies"]]
    errors = Counter(reply["error"] for reply in replies if reply["reward"] is None)
    if errors.total() * 2 > len(replies):
        raise RunError(
            f"The reward failed on {errors.total()} of {len(replies)} replies. {errors.most_common(1)[0][0]}"
        )

    series: defaultdict[str, list[float]] = defaultdict(list)
    for record in records:
        for reply in record["replies"]:
            if "parts" in reply:
                by_source = {f"source/{record['source']}": reply["reward"]} if record["source"] else {}
                named = {"mean": reply["reward"], **reply["parts"], **reply.get("details", {}), **by_source}
                for name, value in named.items():
                    series[f"reward/{name}"].append(value)

    metrics = {name: fmean(values) for name, values in series.items()}
    if series:
        metrics |= {"reward/std": pstdev(series["reward/mean"]), "reward/failed": errors.total()}
    return metrics
