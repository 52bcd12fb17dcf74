"""Engines that sample images."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

from relax_core import UserError, option
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.job import Job
from relax_diffusion.rollout import ImageRequest, Rollout


class ImageEngine(Engine):
    """A pause waits for the requests so far, so that one version of the weights makes a whole trajectory."""

    def __init__(self) -> None:
        self._open: list[Future[Rollout]] = []

    @abstractmethod
    def queue(self, request: ImageRequest) -> Future[Rollout]: ...

    def submit(self, requests: Sequence[ImageRequest]) -> list[Future[Rollout]]:  # type: ignore[override]
        futures = [self.queue(request) for request in requests]
        self._open = [future for future in self._open if not future.done()] + futures
        return futures

    @contextmanager
    def paused(self) -> Iterator[None]:
        wait(self._open)
        self._open = []
        yield


@dataclass
class ImageEngines(EngineFactory):
    def prepare(self, job: Job) -> None:
        if job.task.makes != "images":
            raise UserError(f"{job.engine_key}.name: this engine samples images, but the task needs text.")

    @abstractmethod
    def start(self, job: Job, max_length: int = 0) -> ImageEngine: ...


@dataclass
class SamplerEngines(ImageEngines):
    """Those that run the `Sampler`."""

    offload: bool = option(False, "Keep the text encoder and the VAE on the host, except while they run.")
