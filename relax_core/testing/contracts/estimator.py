"""The contract of an advantage estimator."""

from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relax_core.interfaces.estimator import Outcomes
from relax_core.testing.contracts.base import Contract

# Groups of 4, 3, 2 and 1, interleaved, with replies of uneven length.
GROUPS = [7, 2, 7, 40, 2, 7, 11, 2, 7, 40]
REWARDS = [1.0, 3.0, 0.0, -1.0, 2.5, 0.5, 2.0, 4.0, 0.5, -3.0]
LENGTHS = [3, 1, 5, 2, 4, 4, 2, 5, 1, 3]


class EstimatorContract(Contract):
    kind = "estimator"

    def outcomes(
        self, rewards: list[float] = REWARDS, groups: list[int] = GROUPS, lengths: list[int] = LENGTHS
    ) -> Outcomes:
        """Rewards of two parts, of which the second does not apply to negative ones."""
        total, steps = torch.tensor(rewards, dtype=torch.float64), torch.arange(max(lengths))
        ends = torch.tensor(lengths)[:, None]
        return Outcomes(
            rewards=total,
            groups=torch.tensor(groups),
            mask=steps < ends,
            step_rewards=total[:, None] * (steps == ends - 1),
            parts={"answer": (total / 2).where(total >= 0, total), "format": total.where(total >= 0, torch.nan)},
            weights={"answer": 1.0, "format": 0.5},
            values=(steps + ends).double().sin() * (steps < ends) if self.subject.needs_critic else None,
        )

    def advantages(self, outcomes: Outcomes) -> Tensor:
        """As the trainer reads them: [samples, steps], and here 0 where no step was taken."""
        advantages, mask = self.subject.estimate(outcomes).advantages, outcomes.mask
        assert advantages.shape in (mask.shape[:1], mask.shape)
        return advantages.reshape(len(mask), -1).expand(mask.shape).where(mask, 0.0)

    def test_advantages_are_finite_for_uneven_groups(self) -> None:
        assert self.advantages(self.outcomes()).isfinite().all()

    def test_advantages_are_finite_for_equal_rewards(self) -> None:
        for reward in (0.0, 1.0):
            assert self.advantages(self.outcomes([reward] * len(GROUPS))).isfinite().all()

    def test_advantages_are_finite_for_groups_of_one(self) -> None:
        # Failed rewards can leave a group, or a whole step, with one sample, whatever `min_group_size` is.
        assert self.advantages(self.outcomes(groups=list(range(len(REWARDS))))).isfinite().all()
        assert self.advantages(self.outcomes([1.0], [0], [1])).isfinite().all()

    def test_a_better_reward_gets_a_higher_advantage(self) -> None:
        rewards = [0.0, 0.25, 0.5, 1.0, 2.0, 2.5, 3.0, 5.0]
        by_group = self.advantages(self.outcomes(rewards, [0] * 4 + [1] * 4, [3] * 8)).sum(-1).view(2, 4)
        assert (by_group.diff() >= 0).all()
        assert (by_group[:, -1] > by_group[:, 0]).all()

    def test_the_smallest_allowed_group_gives_a_signal(self) -> None:
        size = self.subject.min_group_size
        rewards = [float(index) for index in range(2 * size)]
        assert self.advantages(self.outcomes(rewards, [0] * size + [1] * size, [2] * 2 * size)).any()

    def test_the_order_of_samples_does_not_matter(self) -> None:
        outcomes, order = self.outcomes(), torch.tensor([8, 3, 0, 9, 5, 1, 6, 2, 7, 4])
        torch.testing.assert_close(self.advantages(_rows(outcomes, order)), self.advantages(outcomes)[order])

    def test_group_ids_are_only_names(self) -> None:
        renamed = self.outcomes(groups=[10**6 - 3 * group for group in GROUPS])
        torch.testing.assert_close(self.advantages(renamed), self.advantages(self.outcomes()))

    def test_padding_is_ignored(self) -> None:
        outcomes = self.outcomes()
        mask = F.pad(outcomes.mask, (0, 3))
        values = None if outcomes.values is None else F.pad(outcomes.values, (0, 3)).where(mask, 9.0)
        padded = replace(outcomes, mask=mask, step_rewards=F.pad(outcomes.step_rewards, (0, 3)), values=values)
        torch.testing.assert_close(self.advantages(padded), F.pad(self.advantages(outcomes), (0, 3)))

    def test_per_group_is_claimed_only_if_groups_are_independent(self) -> None:
        outcomes = self.outcomes()
        together = self.advantages(outcomes)
        apart = torch.zeros_like(together)
        for group in set(GROUPS):
            members = outcomes.groups == group
            apart[members] = self.advantages(_rows(outcomes, members))
        assert not self.subject.per_group or torch.allclose(apart, together)

    def test_a_critic_gets_returns(self) -> None:
        outcomes = self.outcomes()
        returns = self.subject.estimate(outcomes).returns
        assert returns is not None or not self.subject.needs_critic
        assert returns is None or (returns.shape == outcomes.mask.shape and returns[outcomes.mask].isfinite().all())

    def test_the_outcomes_are_left_unchanged(self) -> None:
        outcomes = self.outcomes()
        self.subject.estimate(outcomes)
        torch.testing.assert_close(asdict(outcomes), asdict(self.outcomes()), atol=0, rtol=0, equal_nan=True)


def _rows(outcomes: Outcomes, index: Tensor) -> Outcomes:
    tensors: dict[str, Any] = {name: x[index] for name, x in vars(outcomes).items() if isinstance(x, Tensor)}
    return replace(outcomes, **tensors, parts={name: part[index] for name, part in outcomes.parts.items()})
