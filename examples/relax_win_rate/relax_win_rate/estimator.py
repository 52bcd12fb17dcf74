from dataclasses import dataclass

from relax_core import option
from relax_core.interfaces.estimator import AdvantageEstimator, Estimate, Outcomes


@dataclass
class WinRate(AdvantageEstimator):
    per_group = True
    min_group_size = 2

    margin: float = option(0.0, "Rewards at most this far apart are a draw.", at_least=0)

    def estimate(self, outcomes: Outcomes) -> Estimate:
        lead = outcomes.rewards[:, None] - outcomes.rewards
        decided = (outcomes.groups[:, None] == outcomes.groups) & (lead.abs() > self.margin)
        return Estimate((lead.sign() * decided).sum(-1) / (outcomes.group_size() - 1).clamp(min=1))
