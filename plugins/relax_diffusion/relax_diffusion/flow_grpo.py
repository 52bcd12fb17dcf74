"""FlowGRPO: a few denoising steps are noisy, and so have a log-prob that a clipped policy gradient can train."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from relax_core import UserError, option
from relax_core.interfaces.loss import ImportanceWeights
from relax_core.interfaces.task import Trainer
from relax_core.job import Job
from relax_diffusion.flow import TRANSITIONS, Transition, clipped_terms
from relax_diffusion.groups import Group
from relax_diffusion.replay import Rows
from relax_diffusion.rollout import WINDOW, ImageRequest
from relax_diffusion.task import ImageTask


@dataclass
class FlowGrpo(ImageTask):
    transition: str = option("sde", "The kind of noisy step.", choices=TRANSITIONS)
    noise_level: float = option(0.7, "How noisy it is.", above=0)
    window: int = option(2, "How many steps in a row are noisy and trained. Each group draws their place.", at_least=1)
    window_within: int | None = option(
        None, "They lie in this many first steps. Default: all but the last.", at_least=1
    )
    same_latent: bool = option(True, "A group starts from one latent, so that only its noisy steps set it apart.")
    clip: float = option(1e-4, "How far from 1 a step's ratio still has a gradient.", above=0)
    kl_coef: float = option(0.0, "Weight of the KL divergence from the starting model.", at_least=0)

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef)

    @property
    def remembers_start(self) -> bool:
        return True

    def prepare(self, job: Job) -> Trainer:
        noisy = self.steps - (not TRANSITIONS[self.transition].ends_noisy)
        if self._within > noisy:
            raise UserError(f"task.window_within is {self._within}, but only {noisy} steps can be noisy.")
        if self.window > self._within:
            raise UserError(f"task.window is {self.window}, more than the {self._within} steps of task.window_within.")
        return super().prepare(job)

    def for_training(self, request: ImageRequest) -> ImageRequest:
        start = int(request.generator(WINDOW).integers(self._within - self.window + 1))
        return replace(
            request, same_latent=self.same_latent, window_start=start, window_stop=start + self.window,
            transition=self.transition, noise_level=self.noise_level,
        )  # fmt: skip

    def rows(self, group: Group, most: int) -> Iterator[Rows]:
        rollout = group.rollout
        advantages = torch.from_numpy(np.stack([member.sample.signals["advantage"] for member in group.scored]))
        if not (self.kl_coef or advantages.any()):
            return
        members = torch.tensor([member.member for member in group.scored])
        for place, step in enumerate(rollout.valid.nonzero().flatten().tolist()):
            # Up to its first noisy step such a group is one latent, whose velocity then serves every member.
            is_shared = place == 0 and group.order.request.same_latent
            for some in torch.arange(len(members)).tensor_split(1 if is_shared else -(-len(members) // most)):
                chosen = members[some]
                signals = {
                    "sigmas": rollout.sigmas,
                    "step": torch.tensor([step]),
                    "x_next": rollout.latents[chosen, place + 1],
                    "sampler_logp": rollout.logp[chosen, place],
                    "advantage": advantages[some, place],
                }
                x = rollout.latents[chosen[:1] if is_shared else chosen, place]
                yield Rows(x, rollout.sigmas[step], rollout.texts, signals)

    def before_updates(self, outputs: dict[str, Tensor], rows: Rows) -> dict[str, Tensor]:
        transition = self._transition(rows)
        return {"old_logp": transition.logp(transition.mean(rows.x, outputs["velocity"]), rows.signals["x_next"])}

    def terms(self, outputs: dict[str, Tensor], rows: Rows) -> dict[str, Tensor]:
        transition, signals = self._transition(rows), rows.signals
        mean = transition.mean(rows.x, outputs["velocity"])
        logp = transition.logp(mean, signals["x_next"])
        # Until a step's first update, the old policy is this very forward pass.
        old_logp, sampler_logp = signals.get("old_logp", logp.detach()), signals["sampler_logp"]
        loss = clipped_terms(logp, old_logp, signals["advantage"], clip=self.clip, adv_clip=self.adv_clip)
        loss = loss * ImportanceWeights().weights(old_logp, sampler_logp, torch.ones_like(logp, dtype=torch.bool))
        logged = {
            "logprob_gap": (old_logp - sampler_logp).abs(),
            "policy_shift": (logp - old_logp).abs(),
            "clipped": ((logp - old_logp).expm1().abs() > self.clip).float(),
        }
        if self.kl_coef:
            logged["kl"] = transition.kl(mean, transition.mean(rows.x, outputs["reference/velocity"])).expand_as(logp)
            loss = loss + self.kl_coef * logged["kl"]
        return logged | {"loss": loss}

    @property
    def _within(self) -> int:
        return self.window_within or self.steps - 1

    def _transition(self, rows: Rows) -> Transition:
        return TRANSITIONS[self.transition](rows.signals["sigmas"], rows.signals["step"], self.noise_level)
