"""The built-in policy losses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from relax_core import option
from relax_core.interfaces.loss import AGGREGATIONS, PolicyLoss, PolicySteps


@dataclass
class _Clipping(PolicyLoss):
    clip_low: float = option(0.2, "The ratio is clipped at 1 - clip_low.", at_least=0)
    clip_high: float = option(0.2, "The ratio is clipped at 1 + clip_high.", at_least=0)

    def clipped(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.clip_low, 1 + self.clip_high)

    def pessimistic(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        return torch.maximum(-advantages * ratio, -advantages * self.clipped(ratio))


@dataclass
class PpoClip(_Clipping):
    dual_clip: float | None = option(None, "Caps the ratio where the advantage is negative.", above=1)

    def terms(self, steps: PolicySteps) -> Tensor:
        terms = self.pessimistic(steps.log_ratio.exp(), steps.advantages)
        if self.dual_clip is None:
            return terms
        return torch.where(steps.advantages < 0, terms.minimum(-steps.advantages * self.dual_clip), terms)


@dataclass
class Gspo(_Clipping):
    aggregation: str = option("seq-mean-token-mean", "How terms are averaged over a step.", choices=AGGREGATIONS)
    clip_low: float = option(3e-4, "A reply's ratio is clipped at 1 - clip_low.", at_least=0)
    clip_high: float = option(4e-4, "A reply's ratio is clipped at 1 + clip_high.", at_least=0)

    def terms(self, steps: PolicySteps) -> Tensor:
        log_ratio = steps.log_ratio
        mean = log_ratio.sum(-1, keepdim=True) / steps.mask.sum(-1, keepdim=True).clamp(min=1)
        # The reply's value with each token's own gradient: the same for one advantage a reply, and right for many.
        return self.pessimistic((mean.detach() + (log_ratio - log_ratio.detach())).exp(), steps.advantages)


@dataclass
class Cispo(_Clipping):
    # A weight held up at 1 - clip_low would go on pushing down a token that is already gone.
    clip_low: float = option(1.0, "The weight is clipped at 1 - clip_low.", at_least=0)
    clip_high: float = option(4.0, "The weight is clipped at 1 + clip_high.", at_least=0)

    def terms(self, steps: PolicySteps) -> Tensor:
        return -self.clipped(steps.log_ratio.detach().exp()) * steps.advantages * steps.logp


@dataclass
class Sapo(PolicyLoss):
    aggregation: str = option("seq-mean-token-mean", "How terms are averaged over a step.", choices=AGGREGATIONS)
    tau_pos: float = option(1.0, "Sharpness of the gate where the advantage is positive.", above=0)
    tau_neg: float = option(1.05, "Sharpness of the gate elsewhere.", above=0)

    def terms(self, steps: PolicySteps) -> Tensor:
        tau = torch.full_like(steps.logp, self.tau_neg).masked_fill(steps.advantages > 0, self.tau_pos)
        return -steps.advantages * 4 / tau * torch.sigmoid(tau * steps.log_ratio.expm1())
