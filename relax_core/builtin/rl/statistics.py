"""Metrics of sampled groups, over all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from relax_core import RunError
from relax_core.builtin.rl.groups import Group
from relax_core.interfaces.task import Report
from relax_core.ranks import Ranks


def summarise(groups: Sequence[Group], ranks: Ranks, version: int) -> Report:
    """`version` is that of the weights now. Raises if most rewards failed, since the rest would mislead.

    Only the first rank's records have the texts and ids, which all ranks of a large run would have no room for.
    """
    own = [group.record() for group in groups]
    records = sorted(ranks.gather(list(map(_brief, own))), key=_visit)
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

    completions = [trajectory.completion for group in groups for trajectory in group.trajectories]
    sums = ranks.sum(
        {
            "surprise": sum(-float(completion.logprobs.sum(dtype=np.float64)) for completion in completions),
            "lag": sum(int((version - completion.versions).sum()) for completion in completions),
        }
    )
    tokens = sum(reply["length"] for reply in replies)
    metrics = {name: fmean(values) for name, values in series.items()}
    if series:
        metrics |= {"reward/std": pstdev(series["reward/mean"]), "reward/failed": errors.total()}
    metrics |= _divergences(replies) | {
        "tokens/reply": tokens,
        "reply/length": tokens / len(replies),
        "stop/stop": fmean(reply["stop"] == "stop" for reply in replies),
        "stop/length": fmean(reply["stop"] == "length" for reply in replies),
        "entropy": sums["surprise"] / tokens,
        "staleness/mean": sums["lag"] / tokens,
        "staleness/max": version - min(reply["versions"][0] for reply in replies),
    }
    return Report(metrics, sorted(ranks.gather_on_first(own), key=_visit) or records)


def _brief(record: dict[str, Any]) -> dict[str, Any]:
    replies = [reply | {"length": len(reply["ids"]), "ids": None, "text": None} for reply in record["replies"]]
    return {"group": record["group"], "source": record["source"], "replies": replies}


def _divergences(replies: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The mean reverse KL of a token: from all teachers, and from each."""
    sums: defaultdict[str, float] = defaultdict(float)
    tokens: Counter[str] = Counter()
    for reply in replies:
        for teacher, mean in reply.get("kl", {}).items():
            for name in ("teacher_kl", f"teacher_kl/{teacher}"):
                sums[name] += mean * reply["length"]
                tokens[name] += reply["length"]
    return {name: total / tokens[name] for name, total in sums.items()}


def _visit(record: dict[str, Any]) -> int:
    return record["group"]
