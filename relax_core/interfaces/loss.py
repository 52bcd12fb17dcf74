"""Policy losses. A subclass gives the per-token term; the options here apply to all of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from relax_core.options import option

if TYPE_CHECKING:
    from torch import Tensor

# Past this a ratio means nothing, and its exponential would overflow a sum.
MAX_LOG_RATIO = 20.0


class Aggregation(NamedTuple):
    """A step's loss is the sum of its tokens' terms, each times a weight, over the sum of its samples' counts."""

    token_weight: Callable[[Tensor], Tensor | float]
    sample_count: Callable[[int], int]

    def total(self, terms: Tensor, mask: Tensor, episode_steps: Tensor | None = None) -> Tensor:
        """The samples of one episode weigh as one sample of `episode_steps`, which is shaped like the mask."""
        steps = mask.sum(-1) if episode_steps is None else episode_steps[:, 0]
        return (terms.where(mask, 0.0).sum(-1) * self.token_weight(steps.clamp(min=1).to(terms.dtype))).sum()


AGGREGATIONS = {
    "token-mean": Aggregation(lambda steps: 1.0, lambda steps: steps),
    "seq-mean-token-mean": Aggregation(lambda steps: 1 / steps, lambda steps: min(steps, 1)),
    "seq-mean-token-sum": Aggregation(lambda steps: 1.0, lambda steps: min(steps, 1)),
}

# From log(policy / reference) at a sampled token to an estimate of their KL divergence.
KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: (-log_ratio).expm1() + log_ratio,
}


def log_ratio(logp: Tensor, other: Tensor, mask: Tensor) -> Tensor:
    return (logp - other).where(mask, 0.0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@dataclass
class ImportanceWeights:
    """Corrects for tokens that were sampled by older weights, or with other rounding."""

    level: str = option("token", "One weight for each token, or for each reply.", choices=("token", "sequence", "none"))
    low: float = option(0.0, "The least weight.", at_least=0, at_most=1)
    high: float = option(2.0, "The greatest weight.", at_least=1)
    mode: str = option("clamp", "What happens to a weight out of range.", choices=("clamp", "zero"))

    def weights(self, old_logp: Tensor, sampler_logp: Tensor, mask: Tensor) -> Tensor:
        if self.level == "none":
            return mask.to(old_logp.dtype)
        exponent = log_ratio(old_logp, sampler_logp, mask)
        ratio = (exponent.sum(-1, keepdim=True) if self.level == "sequence" else exponent).exp()
        limited = ratio.clamp(self.low, self.high)
        return (limited if self.mode == "clamp" else limited * (limited == ratio)) * mask


@dataclass(frozen=True)
class PolicySteps:
    """A micro-batch of whole samples. All are [samples, steps], and hold any finite number where masked."""

    logp: Tensor
    old_logp: Tensor  # before this step's first update
    advantages: Tensor
    mask: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return log_ratio(self.logp, self.old_logp, self.mask)


@dataclass
class PolicyLoss(ABC):
    aggregation: str = option("token-mean", "How the tokens' terms are averaged over a step.", choices=AGGREGATIONS)
    kl_coef: float = option(0.0, "Weight of the KL divergence from the starting model.", at_least=0)
    kl_estimator: str = option("k3", "How that divergence is estimated.", choices=KL_ESTIMATORS)
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    mask_truncated: bool = option(False, "Leave replies that were cut off out of the loss and its divisor.")
    importance: ImportanceWeights = field(default_factory=ImportanceWeights)

    @abstractmethod
    def terms(self, steps: PolicySteps) -> Tensor:
        """The loss of each token. It must be 0 for a zero advantage, since such samples are skipped."""
