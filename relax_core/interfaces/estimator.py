"""Advantage estimators: from rewards to how much better each step was than expected."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Outcomes:
    """The scored samples of a step, as float64 CPU tensors. Samples whose reward failed are not among them."""

    rewards: Tensor  # [samples]: the weighted sum of the parts
    groups: Tensor  # [samples]: arbitrary integers, equal for replies to one prompt
    mask: Tensor  # [samples, steps]: True at the steps that the policy took
    step_rewards: Tensor  # [samples, steps]: each reward, at its sample's last step
    parts: dict[str, Tensor] = field(default_factory=dict)  # each [samples]; NaN where a part does not apply
    weights: dict[str, float] = field(default_factory=dict)  # of the parts
    values: Tensor | None = None  # [samples, steps]: the critic's, if the estimator asks for one
    notes: list[dict[str, Any]] = field(default_factory=list)  # for each sample, `Episode.notes` if an agent played it

    def group_sum(self, x: Tensor) -> Tensor:
        """For each sample, the sum of `x` over its group."""
        names, index = self.groups.unique(return_inverse=True)
        return x.new_zeros(len(names)).index_add_(0, index, x)[index]

    def group_size(self) -> Tensor:
        return self.group_sum(self.rewards.new_ones(len(self.rewards)))

    def centred(self, x: Tensor) -> Tensor:
        """`x` minus its group's mean. It is exactly 0 throughout a group of equal values, which is then skipped."""
        names, index = self.groups.unique(return_inverse=True)
        above_least = x - x.new_zeros(len(names)).scatter_reduce_(0, index, x, "amin", include_self=False)[index]
        return above_least - self.group_sum(above_least) / self.group_size()

    def group_std(self, x: Tensor, ddof: int = 1) -> Tensor:
        return (self.group_sum(self.centred(x) ** 2) / (self.group_size() - ddof).clamp(min=1)).sqrt()

    def whitened(self, x: Tensor, eps: float = 1e-8) -> Tensor:
        """[samples, steps] values, moved to mean 0 and variance 1 over all steps taken, and 0 elsewhere."""
        taken = x[self.mask]
        variance = taken.var(correction=min(1, len(taken) - 1))
        return ((x - taken.mean()) / (variance + eps).sqrt()).where(self.mask, 0.0)


@dataclass(frozen=True)
class Estimate:
    advantages: Tensor  # [samples], or [samples, steps]
    returns: Tensor | None = None  # [samples, steps]: what the critic learns to predict
    dropped: Collection[int] = ()  # groups that RL leaves out of the loss and its divisor


@dataclass
class AdvantageEstimator(ABC):
    # True if a group's advantages depend on that group alone. It is then trained while others are still sampled.
    per_group: ClassVar[bool] = False

    # True to have a critic trained on `returns`, and its predictions in `values`.
    needs_critic: ClassVar[bool] = False

    # True if it reads `notes`, which only an agent's episodes have.
    needs_agent: ClassVar[bool] = False

    # The smallest group that gives this estimator a signal.
    min_group_size: ClassVar[int] = 1

    @abstractmethod
    def estimate(self, outcomes: Outcomes) -> Estimate: ...
