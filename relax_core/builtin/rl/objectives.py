"""What one update minimises. Terms are summed here and divided once, so the split into micro-batches cannot matter."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from relax_core.config import MtpConfig
from relax_core.interfaces.backend import Backend
from relax_core.interfaces.loss import AGGREGATIONS, KL_ESTIMATORS, PolicyLoss, PolicySteps, log_ratio
from relax_core.modeling.mtp import MtpLoss
from relax_core.ranks import Ranks
from relax_core.samples import Batch, Sample
from relax_core.trajectory import Trajectory


class Update(ABC):
    def __init__(self, loss: PolicyLoss, mtp: MtpConfig | None = None) -> None:
        self.loss, self.aggregation = loss, AGGREGATIONS[loss.aggregation]
        self.mtp = MtpLoss(mtp or MtpConfig(), self.aggregation)
        self._sums: defaultdict[str, Any] = defaultdict(float)

    def backpropagate(self, backend: Backend, groups: Iterable[Sequence[Trajectory]], ranks: Ranks) -> dict[str, float]:
        """Leave the finished gradient in `backend`, and return the metrics."""
        backend.accumulate(backend.packing.in_order(self._samples(groups)), self._objective)
        sums = ranks.sum({name: float(value) for name, value in self._sums.items()})
        divisor, tokens = max(sums.pop("divisor", 0), 1), max(sums.pop("tokens", 0), 1)
        metrics = {"loss": sums.pop("loss", 0.0) / divisor, "grad_norm": backend.finish_gradient(1 / divisor)}
        return metrics | {name: total / tokens for name, total in sums.items()} | self.mtp.means(ranks)

    @abstractmethod
    def terms(self, outputs: dict[str, Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and other values for each token whose means are logged."""

    def has_gradient(self, sample: Sample) -> bool:
        return True

    def _samples(self, groups: Iterable[Sequence[Trajectory]]) -> Iterator[list[Sample]]:
        spare: list[Sample] | None = []
        for group in groups:
            kept = [t for t in group if not (self.loss.mask_truncated and t.completion.stop == "length")]
            self._sums["divisor"] += sum(self.aggregation.sample_count(len(t.completion.ids)) for t in kept)
            samples = [sample for trajectory in kept for sample in trajectory.samples]
            if needed := [sample for sample in samples if self.mtp.is_on or self.has_gradient(sample)]:
                spare = None
                yield needed
            elif spare is not None:
                spare = spare or samples[:1]
        if spare:
            yield spare  # It adds no gradient, but the step still measures its log-prob gap.

    def _objective(self, outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        terms, logged = self.terms(outputs, batch)
        total = self.aggregation.total(terms, batch.mask, batch.signals.get("episode_steps"))
        self._sums["loss"] += total.detach()
        self._sums["tokens"] += batch.mask.sum()
        for name, values in logged.items():
            self._sums[name] += (values.detach() * batch.mask).sum()
        return total + self.mtp(outputs, batch)


class PolicyUpdate(Update):
    def has_gradient(self, sample: Sample) -> bool:
        has_other_terms = self.loss.kl_coef or self.loss.entropy_coef or "teacher_logp" in sample.signals
        return bool(has_other_terms or sample.signals["advantage"].any())

    def terms(self, outputs: dict[str, Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, mask, logp, sampler_logp = self.loss, batch.mask, outputs["logp"], batch.signals["sampler_logp"]
        # With one update a step, the old policy is this very forward pass.
        old_logp = batch.signals.get("old_logp", logp.detach())
        advantages = batch.signals["advantage"]
        if (teacher_logp := batch.signals.get("teacher_logp")) is not None:
            # In expectation, this gives the gradient of the reverse KL at each position.
            advantages = advantages - batch.signals["teacher_weight"] * log_ratio(old_logp, teacher_logp, mask)
        terms = loss.terms(PolicySteps(logp, old_logp, advantages, mask))
        terms = terms * loss.importance.weights(old_logp, sampler_logp, mask)
        logged = {"logprob_gap": (old_logp - sampler_logp).abs(), "policy_shift": (logp - old_logp).abs()}
        if loss.kl_coef:
            logged["kl"] = KL_ESTIMATORS[loss.kl_estimator](log_ratio(logp, outputs["reference/logp"], mask))
            terms = terms + loss.kl_coef * logged["kl"]
        if loss.entropy_coef:
            terms = terms - loss.entropy_coef * outputs["entropy"]
        return terms, logged


class CriticUpdate(Update):
    def __init__(self, loss: PolicyLoss, clip: float) -> None:
        super().__init__(loss)
        self._clip = clip

    def terms(self, outputs: dict[str, Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        values, old, returns = outputs["value"], batch.signals["old_value"], batch.signals["return"]
        clipped = values.clamp(old - self._clip, old + self._clip)
        return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2, {"value": values}
