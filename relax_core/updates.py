"""The several updates of one RL step, whatever the model makes."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from relax_core.ranks import Ranks


def deal_groups[T](groups: Mapping[int, T], most: int, ranks: Ranks) -> list[list[T]]:
    """This rank's share of each minibatch, from its groups by their visits. Every rank calls this.

    They are dealt over all ranks' groups, so that the number of ranks does not change a minibatch.
    """
    visits = sorted(ranks.gather(list(groups)))
    count = max(1, min(most, len(visits)))
    return [[groups[visit] for visit in visits[index::count] if visit in groups] for index in range(count)]


def update_metrics(updates: Sequence[Mapping[str, float]], lr: float) -> dict[str, float]:
    """Each metric's mean over the updates that have it."""
    names = dict.fromkeys(name for update in updates for name in update)
    means = {name: fmean(update[name] for update in updates if name in update) for name in names}
    return means | {"lr": lr, "updates/skipped": sum(not math.isfinite(update["grad_norm"]) for update in updates)}
