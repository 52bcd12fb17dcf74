"""The contract of a policy loss."""

from dataclasses import replace

import torch
from torch import Tensor

from relax_core.interfaces.loss import PolicySteps
from relax_core.testing.contracts.base import Contract


class LossContract(Contract):
    kind = "loss"

    def steps(self, drift: float = 0.1) -> PolicySteps:
        """Three samples of uneven length, whose log-probs have moved by up to `drift`."""
        mask = torch.arange(4) < torch.tensor([[4], [2], [3]])
        old_logp = -torch.linspace(0.5, 3, 12).view(3, 4)
        advantages = torch.tensor([[1.0], [-0.5], [2.0]]).expand(3, 4)
        return PolicySteps(old_logp + drift * (7 * old_logp).sin(), old_logp, advantages, mask)

    def terms_and_gradient(self, steps: PolicySteps) -> Tensor:
        """The two stacked, as [2, samples, steps], with the terms 0 where masked."""
        logp = steps.logp.clone().requires_grad_()
        terms = self.subject.terms(replace(steps, logp=logp))
        assert terms.shape == steps.mask.shape
        terms = terms.where(steps.mask, 0.0)
        return torch.stack([terms.detach(), *torch.autograd.grad(terms.sum(), logp)])

    def test_on_policy_a_token_moves_the_way_of_its_advantage(self) -> None:
        steps = self.steps(drift=0)
        _, gradient = self.terms_and_gradient(steps)
        torch.testing.assert_close(-gradient.sign(), steps.advantages.sign() * steps.mask)

    def test_a_zero_advantage_has_no_loss(self) -> None:
        assert not self.terms_and_gradient(replace(self.steps(), advantages=torch.zeros(3, 4))).any()

    def test_it_is_finite_far_off_policy(self) -> None:
        steps = self.steps()
        assert self.terms_and_gradient(replace(steps, logp=steps.logp - 200)).isfinite().all()
        assert self.terms_and_gradient(replace(steps, old_logp=steps.old_logp - 200)).isfinite().all()

    def test_masked_steps_are_ignored(self) -> None:
        steps = self.steps()
        junk = {"logp": -1.0, "old_logp": -500.0, "advantages": 9.0}
        filled = replace(steps, **{name: getattr(steps, name).where(steps.mask, x) for name, x in junk.items()})
        torch.testing.assert_close(self.terms_and_gradient(filled), self.terms_and_gradient(steps))

    def test_a_sample_ignores_its_micro_batch(self) -> None:
        steps = self.steps()
        alone = PolicySteps(**{name: rows[1:2, :2] for name, rows in vars(steps).items()})
        torch.testing.assert_close(self.terms_and_gradient(alone), self.terms_and_gradient(steps)[:, 1:2, :2])
