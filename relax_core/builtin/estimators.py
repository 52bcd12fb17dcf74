"""The built-in advantage estimators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from relax_core import option
from relax_core.interfaces.estimator import AdvantageEstimator, Estimate, Outcomes


class DrGrpo(AdvantageEstimator):
    per_group = True
    min_group_size = 2

    def estimate(self, outcomes: Outcomes) -> Estimate:
        return Estimate(outcomes.centred(outcomes.rewards))


class Rloo(DrGrpo):
    def estimate(self, outcomes: Outcomes) -> Estimate:
        size = outcomes.group_size()
        return Estimate(outcomes.centred(outcomes.rewards) * size / (size - 1).clamp(min=1))


@dataclass
class _Normalising(AdvantageEstimator):
    min_group_size = 2

    eps: float = option(1e-6, "Added to a standard deviation before dividing by it.", above=0)
    ddof: int = option(1, "1 for the sample's standard deviation, 0 for the population's.", at_least=0, at_most=1)

    def in_group(self, outcomes: Outcomes, rewards: Tensor) -> Tensor:
        return outcomes.centred(rewards) / (outcomes.group_std(rewards, self.ddof) + self.eps)

    def step_std(self, x: Tensor) -> Tensor:
        return x.std(correction=min(self.ddof, len(x) - 1)) + self.eps


class Grpo(_Normalising):
    per_group = True

    def estimate(self, outcomes: Outcomes) -> Estimate:
        return Estimate(self.in_group(outcomes, outcomes.rewards))


class GlobalStd(_Normalising):
    def estimate(self, outcomes: Outcomes) -> Estimate:
        return Estimate(outcomes.centred(outcomes.rewards) / self.step_std(outcomes.rewards))


class Gdpo(_Normalising):
    def estimate(self, outcomes: Outcomes) -> Estimate:
        total = self.weighted_sum(outcomes)
        return Estimate((total - total.mean()) / self.step_std(total))

    def weighted_sum(self, outcomes: Outcomes) -> Tensor:
        total = torch.zeros_like(outcomes.rewards)
        for name, part in outcomes.parts.items():
            applies = ~part.isnan()
            scored = Outcomes(part[applies], outcomes.groups[applies], outcomes.mask[applies], part[applies])
            total[applies] += outcomes.weights[name] * self.in_group(scored, scored.rewards)
        return total


class GdpoToken(Gdpo):
    def estimate(self, outcomes: Outcomes) -> Estimate:
        return Estimate(outcomes.whitened(self.weighted_sum(outcomes)[:, None] * outcomes.mask))


class ReinforcePlusPlusBaseline(AdvantageEstimator):
    min_group_size = 2

    def estimate(self, outcomes: Outcomes) -> Estimate:
        return Estimate(outcomes.whitened(outcomes.centred(outcomes.rewards)[:, None] * outcomes.mask))


@dataclass
class ReinforcePlusPlus(AdvantageEstimator):
    gamma: float = option(1.0, "Discount for each token.", at_least=0, at_most=1)

    def estimate(self, outcomes: Outcomes) -> Estimate:
        returns = _discounted_sums(outcomes.step_rewards, outcomes.mask, self.gamma)
        return Estimate(outcomes.whitened(returns), returns)


@dataclass
class Gae(AdvantageEstimator):
    needs_critic = True

    gamma: float = option(1.0, "Discount for each token.", at_least=0, at_most=1)
    lam: float = option(1.0, "1 trusts the rewards that followed; less trusts the critic.", at_least=0, at_most=1)

    def estimate(self, outcomes: Outcomes) -> Estimate:
        assert outcomes.values is not None
        mask, values = outcomes.mask, outcomes.values.where(outcomes.mask, 0.0)
        # In row order, a step's successor is the next step taken, unless the row ends with it.
        has_next = mask.cumsum(-1) < mask.sum(-1, keepdim=True)
        next_values = torch.zeros_like(values).masked_scatter(mask, values[mask].roll(-1)).where(has_next, 0.0)
        surprises = outcomes.step_rewards + self.gamma * next_values - values
        advantages = _discounted_sums(surprises, mask, self.gamma * self.lam)
        return Estimate(outcomes.whitened(advantages), advantages + values)


def _discounted_sums(x: Tensor, mask: Tensor, discount: float) -> Tensor:
    """At each step taken, the discounted sum of `x` from there on. Masked steps cost no discount."""
    sums, running = torch.zeros_like(x), x.new_zeros(len(x))
    for step in reversed(range(x.shape[1])):
        sums[:, step] = running = torch.where(mask[:, step], x[:, step] + discount * running, running)
    return sums.where(mask, 0.0)
