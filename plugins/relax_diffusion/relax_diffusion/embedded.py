"""Samples on a thread of the trainer's process."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from relax_core.job import Job
from relax_diffusion.engine import ImageEngine, SamplerEngines
from relax_diffusion.rollout import ImageRequest, Rollout
from relax_diffusion.sampler import Sampler


class Embedded(SamplerEngines):
    def start(self, job: Job, max_length: int = 0) -> ImageEngine:
        return EmbeddedEngine(job, Sampler(job, offload=self.offload))


class EmbeddedEngine(ImageEngine):
    def __init__(self, job: Job, sampler: Sampler) -> None:
        super().__init__()
        self._sampler = sampler
        self._thread = ThreadPoolExecutor(1, "sampler")
        if job.on_gpu:
            self._thread.submit(torch.cuda.set_device, job.device)

    def queue(self, request: ImageRequest) -> Future[Rollout]:
        return self._thread.submit(self._sampler.sample, request)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        self._sampler.require_all(self._sampler.load_weights(weights, share=share))
        self._sampler.version = version

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
