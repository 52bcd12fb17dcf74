"""Metrics of sampled groups, over all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from relax_core.builtin.rl.groups import Group
from relax_core.interfaces.task import Report
from relax_core.ranks import Ranks
from relax_core.rewards.metrics import reward_metrics


def summarise(groups: Sequence[Group], ranks: Ranks, version: int) -> Report:
    """`version` is that of the weights now.

    Only the first rank's records have the texts and ids, which all ranks of a large run would have no room for.
    """
    own = [group.record() for group in groups]
    records = sorted(ranks.gather(list(map(_brief, own))), key=_visit)
    replies = [reply for record in records for reply in record["replies"]]
    metrics = reward_metrics(records)
    completions = [trajectory.completion for group in groups for trajectory in group.trajectories]
    sums = ranks.sum(
        {
            "surprise": sum(-float(completion.logprobs.sum(dtype=np.float64)) for completion in completions),
            "lag": sum(int((version - completion.versions).sum()) for completion in completions),
        }
    )
    tokens = sum(reply["length"] for reply in replies)
    metrics |= _divergences(replies) | {
        "tokens/reply": tokens,
        "reply/length": tokens / len(replies),
        "stop/stop": fmean(reply["stop"] == "stop" for reply in replies),
        "stop/length": fmean(reply["stop"] == "length" for reply in replies),
        "entropy": sums["surprise"] / tokens,
        "staleness/mean": sums["lag"] / tokens,
        "staleness/max": version - min(reply["versions"][0] for reply in replies if reply["versions"]),
    }
    metrics |= {name: fmean(reply["metrics"][name] for reply in replies) for name in replies[0].get("metrics", ())}
    return Report(metrics, sorted(ranks.gather_on_first(own), key=_visit) or records)


def _brief(record: dict[str, Any]) -> dict[str, Any]:
    bulky = dict.fromkeys(("ids", "text", "messages", "notes"))
    replies = [reply | {"length": len(reply["ids"])} | bulky for reply in record["replies"]]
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
