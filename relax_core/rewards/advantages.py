"""Hands scored trajectories to the estimator, and writes its answer into their samples."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from relax_core import RunError
from relax_core.interfaces.estimator import AdvantageEstimator, Outcomes
from relax_core.ranks import Ranks
from relax_core.samples import pad, step_mask
from relax_core.trajectory import Verdict


class Steps(Protocol):
    """The tokens of a reply, or the denoising steps of an image."""

    signals: dict[str, NDArray[np.float32]]

    @property
    def steps(self) -> int: ...


class Scored(Protocol):
    group: int
    member: int
    verdict: Verdict

    @property
    def samples(self) -> Sequence[Steps]:
        """The estimator sees their steps as one row."""


class _Summary(NamedTuple):
    """All that other ranks need to know of a trajectory."""

    group: int
    member: int
    steps: int
    verdict: Verdict
    values: NDArray[np.float32] | None


def assign_advantages(
    trajectories: Sequence[Scored], estimator: AdvantageEstimator, weights: Mapping[str, float], ranks: Ranks
) -> Collection[int]:
    """Set the signals "advantage" and, for a critic, "return". Returns the groups that the estimator drops.

    Unless the estimator is per group, all ranks call.
    """
    summaries = list(map(_summary, trajectories))
    summaries = sorted(summaries if estimator.per_group else ranks.gather(summaries), key=lambda summary: summary[:2])
    if not summaries:
        return ()
    outcomes = _outcomes(summaries, weights)
    estimate = estimator.estimate(outcomes)
    signals = {"advantage": estimate.advantages} | ({"return": estimate.returns} if estimator.needs_critic else {})
    row_of = {summary[:2]: row for row, summary in enumerate(summaries)}
    for name, values in signals.items():
        table = _per_step(values, outcomes.mask, f"{type(estimator).__name__} gave {name}s that")
        for trajectory in trajectories:
            row = table[row_of[trajectory.group, trajectory.member]]
            for sample in trajectory.samples:
                sample.signals[name], row = row[: sample.steps].copy(), row[sample.steps :]
    return estimate.dropped


def _summary(trajectory: Scored) -> _Summary:
    samples = trajectory.samples
    values = np.concatenate([s.signals["old_value"] for s in samples]) if "old_value" in samples[0].signals else None
    return _Summary(trajectory.group, trajectory.member, sum(s.steps for s in samples), trajectory.verdict, values)


def _outcomes(summaries: Sequence[_Summary], weights: Mapping[str, float]) -> Outcomes:
    steps = [summary.steps for summary in summaries]
    mask = step_mask(steps)
    rewards = torch.tensor([summary.verdict.reward for summary in summaries], dtype=torch.float64)
    parts = {name: rewards.new_tensor([s.verdict.parts.get(name, np.nan) for s in summaries]) for name in weights}
    values = [summary.values for summary in summaries if summary.values is not None]
    return Outcomes(
        rewards=rewards,
        groups=torch.tensor([summary.group for summary in summaries]),
        mask=torch.from_numpy(mask),
        step_rewards=rewards.new_zeros(mask.shape).scatter_(1, torch.tensor(steps)[:, None] - 1, rewards[:, None]),
        parts=parts,
        weights=dict(weights),
        values=torch.from_numpy(pad(values, mask)).double() if values else None,
        notes=[summary.verdict.notes for summary in summaries],
    )


def _per_step(values: torch.Tensor | None, mask: torch.Tensor, complaint: str) -> NDArray[np.float32]:
    if values is None or values.shape not in (mask.shape, mask.shape[:1]):
        raise RunError(f"{complaint} are not shaped {list(mask.shape[:1])} or {list(mask.shape)}.")
    table = values.reshape(len(mask), -1).expand(mask.shape).float()
    if not table[mask].isfinite().all():
        raise RunError(f"{complaint} are not finite.")
    return table.numpy()
