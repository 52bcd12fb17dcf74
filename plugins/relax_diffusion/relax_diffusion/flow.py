"""The mathematics of flow matching, where x = (1 - sigma) * data + sigma * noise and the velocity is noise - data.

Latents have the batch first. A sigma is one number for each row, or one for all.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from relax_core.interfaces.loss import MAX_LOG_RATIO


def by_row(values: Tensor, latents: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (latents.ndim - 1))


def row_mean(latents: Tensor) -> Tensor:
    return latents.flatten(1).mean(1)


def noised(data: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    return torch.lerp(data, noise, by_row(sigma, data))


@dataclass(frozen=True)
class Transition(ABC):
    """A noisy move from `sigmas[step]` to `sigmas[step + 1]`. With no noise it is Euler's step."""

    sigmas: Tensor
    step: Tensor | int
    noise_level: float

    # Whether the step that reaches the data still has noise.
    ends_noisy: ClassVar[bool]

    @property
    @abstractmethod
    def std(self) -> Tensor: ...

    @abstractmethod
    def mean(self, x: Tensor, velocity: Tensor) -> Tensor: ...

    @abstractmethod
    def logp(self, mean: Tensor, x_next: Tensor) -> Tensor:
        """For each row, the mean over its elements."""

    def sample(self, mean: Tensor, noise: Tensor) -> Tensor:
        return mean + by_row(self.std, mean) * noise

    def kl(self, mean: Tensor, other_mean: Tensor) -> Tensor:
        return row_mean((mean - other_mean) ** 2) / (2 * self.std**2)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.sigmas[self.step], self.sigmas[self.step + 1]


class Sde(Transition):
    """Has the marginals of the deterministic flow."""

    ends_noisy = True

    @property
    def std(self) -> Tensor:
        now, after = self.ends
        return (self._diffusion_squared * (now - after)).sqrt()

    def mean(self, x: Tensor, velocity: Tensor) -> Tensor:
        now, after, squared = (by_row(values, x) for values in (*self.ends, self._diffusion_squared))
        return x - (now - after) * (velocity + squared / (2 * now) * (x + (1 - now) * velocity))

    def logp(self, mean: Tensor, x_next: Tensor) -> Tensor:
        std = self.std
        return -row_mean((x_next - mean) ** 2) / (2 * std**2) - std.log() - math.log(2 * math.pi) / 2

    @property
    def _diffusion_squared(self) -> Tensor:
        now, _ = self.ends
        # It is infinite at pure noise, so there the next sigma stands in. A schedule may miss 1 by its rounding.
        return self.noise_level**2 * now / (1 - now.where(now < 1 - 1e-6, self.sigmas[1]))


class Cps(Transition):
    """Swaps a share of the predicted noise for new noise, so that the total is what the next sigma expects."""

    ends_noisy = False

    @property
    def std(self) -> Tensor:
        return self.ends[1] * math.sin(self.noise_level * math.pi / 2)

    def mean(self, x: Tensor, velocity: Tensor) -> Tensor:
        now, after = (by_row(sigma, x) for sigma in self.ends)
        kept = after * abs(math.cos(self.noise_level * math.pi / 2))
        return (1 - after) * (x - now * velocity) + kept * (x + (1 - now) * velocity)

    def logp(self, mean: Tensor, x_next: Tensor) -> Tensor:
        """A score rather than a density: it has no variance."""
        return -row_mean((x_next - mean) ** 2)


TRANSITIONS: dict[str, type[Transition]] = {"sde": Sde, "cps": Cps}


def clipped_terms(logp: Tensor, old_logp: Tensor, advantages: Tensor, *, clip: float, adv_clip: float) -> Tensor:
    """FlowGRPO's loss for each row."""
    ratio = (logp - old_logp).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    advantages = advantages.clamp(-adv_clip, adv_clip)
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


def nft_terms(
    x: Tensor, data: Tensor, sigma: Tensor, velocity: Tensor, old_velocity: Tensor, advantages: Tensor,
    *, beta: float, adv_clip: float, weight_floor: float = 1e-5,
) -> Tensor:  # fmt: skip
    """DiffusionNFT's loss for each row: a good image draws the velocity to it, and a bad one its mirror image."""

    def fit(guess: Tensor) -> Tensor:
        error = x - by_row(sigma, x) * guess - data
        return row_mean(error**2) / row_mean(error.detach().abs()).clamp(min=weight_floor)

    goodness = 0.5 + advantages.clamp(-adv_clip, adv_clip) / (2 * adv_clip)
    change = beta * (velocity - old_velocity)
    return adv_clip / beta * (goodness * fit(old_velocity + change) + (1 - goodness) * fit(old_velocity - change))
