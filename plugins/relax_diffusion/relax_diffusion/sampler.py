"""Denoises one group at a time. Every engine runs this."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn

from relax_core import RunError
from relax_core.job import Job
from relax_core.modeling.compiling import compile_blocks
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.modeling.placement import CPU_TOKENS, GPU_TOKENS
from relax_diffusion import vae
from relax_diffusion.flow import TRANSITIONS, noised
from relax_diffusion.model import ImageBridge
from relax_diffusion.rollout import PROBE, START, STEP, ImageRequest, Rollout

CACHED_PROMPTS = 1024
DECODED_PIXELS = 2**21  # at once


class Sampler:
    def __init__(self, job: Job, *, offload: bool = False) -> None:
        assert isinstance(job.bridge, ImageBridge)
        self._job, self._bridge, self._offload, self._device = job, job.bridge, offload, job.device
        self._model = self._bridge.load(job.model_path).requires_grad_(False)
        self._weights = dict(self._model.network.named_parameters())
        self._base = {name: weight.data for name, weight in self._weights.items()}  # mapped from the files
        # The transformer goes to the device at its first use, by when it may share the trainer's tensors.
        self._unplaced = set(self._weights)
        self._pipeline = self._bridge.load_pipeline(job.model_path, job.dtype)
        vae.for_still_images(self._pipeline.vae)
        if job.compiles:
            compile_blocks(self._model)
            self._pipeline.vae.decoder.compile(dynamic=False, options={"deterministic": job.deterministic})
        if not job.on_gpu:
            speed_up_linear_layers(self._model)
        if not offload:
            self._pipeline.to(job.device)
        self._encoded = lru_cache(CACHED_PROMPTS)(self._encode)
        self.version = 0

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], *, share: bool = False) -> set[str]:
        """Returns their names."""
        names = set()
        for name, tensor in weights:
            if name not in self._weights or tensor.shape != self._weights[name].shape:
                raise RunError(f"The engine has no weight {name} of shape {list(tensor.shape)}.")
            self._weights[name].data = tensor.detach().to(self._device, self._job.dtype, copy=not share)
            names.add(name)
        self._unplaced -= names
        return names

    def require_all(self, names: set[str]) -> None:
        if missing := self._weights.keys() - names:
            raise RunError(f"The engine was sent no {min(missing)}.")

    def merged(self, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's weights plus a peft adapter's update, rounded as the trainer's own merge is."""
        lora = self._job.config.model.lora
        for key in (key for key in adapter if ".lora_A." in key):
            name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
            if name not in self._base:
                raise RunError(f"The engine has no weight {name}.")
            a, b = (adapter[half].to(self._device).float() for half in (key, key.replace(".lora_A.", ".lora_B.")))
            base = self._base[name].to(self._device, self._job.dtype)
            yield name, base.float().addmm(b, a, alpha=lora.scaled_alpha / lora.rank)

    @torch.no_grad()
    def sample(self, request: ImageRequest) -> Rollout:
        self.load_weights([(name, self._base[name]) for name in self._unplaced])
        prompts = [request.prompt, request.negative_prompt] if request.guidance != 1 else [request.prompt]
        encoded = [self._encoded(prompt) for prompt in prompts]
        texts = [text.to(self._device) for text in encoded]
        schedule = self._bridge.sigmas(self._pipeline, request.steps, request.grid[0] * request.grid[1])
        sigmas, members = schedule.to(self._device), range(request.images)
        window = range(request.window_start, request.window_stop)

        # A group that starts from one latent is a single row, until its first noisy step broadcasts it.
        x = self._noise(request, [(START, member) for member in members[: 1 if request.same_latent else None]])
        latents: list[Tensor] = []
        logp = [x.new_zeros(request.images, 0)]
        for step in range(request.steps):
            velocity = self._velocity(request, x, sigmas[step], texts)
            if step in window:
                transition = TRANSITIONS[request.transition](sigmas, step, request.noise_level)
                mean = transition.mean(x, velocity)
                latents = latents or [x]
                x = transition.sample(mean, self._noise(request, [(STEP, member, step) for member in members]))
                latents.append(x)
                logp.append(transition.logp(mean, x)[:, None])
            else:
                x = x + (sigmas[step + 1] - sigmas[step]) * velocity
        x = x.expand(request.images, -1, -1)
        return Rollout(
            images=self._decode(x, request),
            text=encoded[0],
            negative_text=encoded[1] if encoded[1:] else torch.empty(0),
            sigmas=schedule,
            valid=torch.tensor([step in window for step in range(request.steps)]),
            latents=torch.stack([state.expand_as(x) for state in latents or [x]], 1).cpu(),
            logp=torch.cat(logp, 1).cpu(),
            probed=self._probe(request, x, sigmas, texts).cpu(),
            version=torch.tensor(self.version),
        )

    def _velocity(self, request: ImageRequest, x: Tensor, sigma: Tensor, texts: Sequence[Tensor]) -> Tensor:
        row_tokens = sum(x.shape[1] + len(text) for text in texts)
        count = min(len(x), -(-len(x) * row_tokens // (2 * GPU_TOKENS if self._job.on_gpu else CPU_TOKENS)))
        parts = zip(x.tensor_split(count), sigma.expand(len(x)).tensor_split(count), strict=True)
        return torch.cat([self._model.velocity(*part, texts, request.grid, request.guidance) for part in parts])

    def _probe(self, request: ImageRequest, data: Tensor, sigmas: Tensor, texts: Sequence[Tensor]) -> Tensor:
        probed, members = data.new_empty(len(data), request.probes, *data.shape[1:]), range(request.images)
        for probe, steps in enumerate(zip(*map(request.probe_steps, members), strict=True)):
            noise, sigma = self._noise(request, [(PROBE, member, probe) for member in members]), sigmas[list(steps)]
            probed[:, probe] = self._velocity(request, noised(data, noise, sigma), sigma, texts)
        return probed

    def _noise(self, request: ImageRequest, keys: Iterable[tuple[int, ...]]) -> Tensor:
        return torch.stack([request.noise(self._model.channels, *key) for key in keys]).to(self._device)

    def _encode(self, prompt: str) -> Tensor:
        with self._on_device(self._pipeline.text_encoder):
            return self._bridge.encode(self._pipeline, prompt, self._device).to("cpu", copy=True)

    def _decode(self, x: Tensor, request: ImageRequest) -> Tensor:
        pixels = x.shape[1] * (2 * self._pipeline.vae_scale_factor) ** 2
        with self._on_device(self._pipeline.vae):
            parts = x.split(max(1, DECODED_PIXELS // pixels))
            return torch.cat([vae.decode(self._pipeline.vae, part, request.grid) for part in parts]).cpu()

    @contextmanager
    def _on_device(self, module: nn.Module) -> Iterator[None]:
        """An offloaded module never changes, so its copy on the device is dropped rather than moved back."""
        on_host = {weight: weight.data for weight in module.parameters()} if self._offload else {}
        if on_host:
            module.to(self._device)
        try:
            yield
        finally:
            for weight, data in on_host.items():
                weight.data = data
