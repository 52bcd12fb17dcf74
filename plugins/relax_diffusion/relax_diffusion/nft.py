"""DiffusionNFT: finished images are noised again, and the model moves towards the good ones and away from the bad.

The engine gives the old velocities with the images, so they come from the very weights that sampled, however late.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

import torch
from torch import Tensor

from relax_core import UserError, option
from relax_core.interfaces.task import Trainer
from relax_core.job import Job
from relax_diffusion.flow import nft_terms, noised, row_mean
from relax_diffusion.groups import Group
from relax_diffusion.replay import Rows
from relax_diffusion.rollout import PROBE, ImageRequest
from relax_diffusion.task import ImageTask


@dataclass
class Nft(ImageTask):
    trained_steps: int | None = option(None, "At how many of its sigmas an image is trained. Default: all.", at_least=1)
    beta: float = option(1.0, "The less, the further the model may move from the sampling weights.", above=0)
    ref_coef: float = option(0.0, "Weight of the squared distance from the starting model's velocity.", at_least=0)
    ema_decay: float = option(0.5, "The most of the sampling weights that stays after a step.", at_least=0, at_most=1)
    ema_ramp: float = option(0.001, "That share starts at 0, and grows by this much a step.", above=0)

    @property
    def needs_reference(self) -> bool:
        return bool(self.ref_coef)

    def prepare(self, job: Job) -> Trainer:
        if (self.trained_steps or 0) > self.steps:
            raise UserError(f"task.trained_steps is {self.trained_steps}, more than task.steps ({self.steps}).")
        return super().prepare(job)

    def sampling_decay(self, step: int) -> float:
        return min(step * self.ema_ramp, self.ema_decay)

    def for_training(self, request: ImageRequest) -> ImageRequest:
        return replace(request, probes=self.trained_steps or self.steps)

    def rows(self, group: Group, most: int) -> Iterator[Rows]:
        rollout, request = group.rollout, group.order.request
        points = [
            (member.member, probe, step, float(member.sample.signals["advantage"][probe]))
            for member in group.scored
            for probe, step in enumerate(request.probe_steps(member.member))
        ]
        for some in batched(points, most):
            members, probes, steps, advantages = map(torch.tensor, zip(*some, strict=True))
            data, sigma = rollout.latents[members, -1], rollout.sigmas[steps]
            noise = torch.stack([request.noise(data.shape[-1], PROBE, member, probe) for member, probe, *_ in some])
            signals = {"data": data, "old_velocity": rollout.probed[members, probes], "advantage": advantages}
            yield Rows(noised(data, noise, sigma), sigma, rollout.texts, signals)

    def terms(self, outputs: dict[str, Tensor], rows: Rows) -> dict[str, Tensor]:
        velocity, old_velocity = outputs["velocity"], rows.signals["old_velocity"]
        loss = nft_terms(
            rows.x, rows.signals["data"], rows.sigma, velocity, old_velocity, rows.signals["advantage"],
            beta=self.beta, adv_clip=self.adv_clip,
        )  # fmt: skip
        logged = {"sampler_distance": row_mean((velocity - old_velocity) ** 2)}
        if self.ref_coef:
            logged["reference_distance"] = row_mean((velocity - outputs["reference/velocity"]) ** 2)
            loss = loss + self.ref_coef * logged["reference_distance"]
        return logged | {"loss": loss}
