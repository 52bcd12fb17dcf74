"""What an image engine is asked for, and what it gives back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relax_core import RunError
from relax_diffusion.model import Grid

# The uses of a request's seed.
START, STEP, WINDOW, PROBE_SIGMAS, PROBE = range(5)


@dataclass(frozen=True)
class ImageRequest:
    """A group of images of one prompt. Nothing else but the weights decides them."""

    prompt: str
    images: int
    seed: int
    grid: Grid
    steps: int
    guidance: float = 1.0
    negative_prompt: str = ""
    same_latent: bool = False

    # The steps from `window_start` up to `window_stop` are noisy.
    window_start: int = 0
    window_stop: int = 0
    transition: str = "sde"
    noise_level: float = 0.0

    # At how many sigmas each finished image is noised again, for the sampling weights' velocity there.
    probes: int = 0

    def generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def noise(self, channels: int, *key: int) -> Tensor:
        """Drawn on the host, so that it is the same on every device."""
        return torch.from_numpy(self.generator(*key).standard_normal((self.grid[0] * self.grid[1], channels), "f"))

    def probe_steps(self, member: int) -> list[int]:
        return self.generator(PROBE_SIGMAS, member).permutation(self.steps)[: self.probes].tolist()


@dataclass(frozen=True)
class Rollout:
    """The trajectories of a group, in host memory. Latents are float32, exactly as they were sampled."""

    images: Tensor  # [images, height, width, 3], as bytes
    text: Tensor  # the encoded prompt
    negative_text: Tensor  # empty without guidance
    sigmas: Tensor  # [steps + 1]
    valid: Tensor  # [steps]: the noisy steps, which are the ones that have a log-prob
    latents: Tensor  # [images, valid steps + 1, tokens, channels]: around the valid steps, or else only the last
    logp: Tensor  # [images, valid steps]
    probed: Tensor  # [images, probes, tokens, channels]
    version: Tensor  # of the weights

    @property
    def texts(self) -> list[Tensor]:
        return [self.text, self.negative_text] if len(self.negative_text) else [self.text]

    def check(self, request: ImageRequest, version: int) -> None:
        """Raise unless this answers `request`, from the weights `version`."""
        window, tokens = range(request.window_start, request.window_stop), request.grid[0] * request.grid[1]
        shapes = {
            "images": (request.images,),
            "sigmas": (request.steps + 1,),
            "latents": (request.images, len(window) + 1, tokens),
            "logp": (request.images, len(window)),
            "probed": (request.images, request.probes, tokens),
        }
        faults = {
            f"its {name} do not start with the shape {list(shape)}": getattr(self, name).shape[: len(shape)] != shape
            for name, shape in shapes.items()
        } | {
            f"it comes from version {int(self.version)} of the weights, not {version}": self.version != version,
            "its noisy steps are not those asked for": self.valid.tolist()
            != [s in window for s in range(request.steps)],
            "its sigmas do not fall to 0": not (self.sigmas.diff() < 0).all() or self.sigmas[-1:].any(),
            "its latents are not float32": self.latents.dtype != torch.float32,
            "it is not finite": not all(values.isfinite().all() for values in (self.latents, self.logp, self.probed)),
        }
        if found := [fault for fault, is_present in faults.items() if is_present]:
            raise RunError(f"The engine gave a bad trajectory for {request.prompt!r:.80}: {found[0]}.")
