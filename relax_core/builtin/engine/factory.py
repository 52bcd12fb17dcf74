"""The embedded engine's options, and how its parts are put together."""

from dataclasses import dataclass

import psutil
import torch

from relax_core import UserError, option
from relax_core.builtin.engine.cache import KvCache
from relax_core.builtin.engine.runner import Runner
from relax_core.builtin.engine.scheduler import PagedScheduler
from relax_core.builtin.engine.scorer import EmbeddedScorer
from relax_core.builtin.engine.unpacked import UnpackedScheduler
from relax_core.builtin.engine.worker import EmbeddedEngine, Scheduler
from relax_core.interfaces.bridge import LanguageModel
from relax_core.interfaces.engine import Engine, EngineFactory, Scorer
from relax_core.job import Job
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.modeling.placement import free_gpu_bytes, place
from relax_core.modeling.routing import Routing

# Shares of the memory that the trainer has left on a GPU, and of all memory on a CPU.
GPU_CACHE_SHARE, CPU_CACHE_SHARE = 0.5, 0.25


@dataclass
class Embedded(EngineFactory):
    reads_media = True

    max_batch: int = option(512, "Replies decoded at once. Others wait.", at_least=1)
    cache_tokens: int | None = option(None, "The KV cache grows to this size. Default: by free memory.", at_least=1)

    def check_length(self, max_length: int) -> None:
        _require_room(self.cache_tokens or max_length, max_length)

    def start(self, job: Job, max_length: int) -> Engine:
        model = _placed_model(job)
        with torch.no_grad():
            scheduler = self._scheduler(job, model, max_length)
        return EmbeddedEngine(model, scheduler, job.device, max_length, job.model.vocab_size)

    def start_scorer(self, job: Job, max_length: int) -> Scorer:
        return EmbeddedScorer(job, _placed_model(job), max_length)

    def _scheduler(self, job: Job, model: LanguageModel, max_length: int) -> Scheduler:
        routing = Routing(model, job.model.experts) if job.replays_routing and job.model.experts else None
        if not model.packs:
            return UnpackedScheduler(model, job.device, job.model.vocab_size, self.max_batch, routing)
        if job.on_gpu:
            budget = GPU_CACHE_SHARE * free_gpu_bytes()
        else:
            budget = CPU_CACHE_SHARE * psutil.virtual_memory().total / job.ranks.size
        cache = KvCache(model, job.device)
        cache.limit = self.cache_tokens or int(budget / cache.bytes_per_token)
        _require_room(cache.limit, max_length)
        if not job.on_gpu:
            return PagedScheduler(Runner(model, cache, job.model.vocab_size, routing), cache, self.max_batch)
        from relax_core.builtin.engine.gpu_runner import GpuRunner

        runner = GpuRunner(
            model, cache, job.model.vocab_size, self.max_batch, max_length,
            compiles=job.compiles, expects_nucleus=job.config.rollout.top_p < 1, routing=routing,
        )  # fmt: skip
        return PagedScheduler(runner, cache, self.max_batch)


def _placed_model(job: Job) -> LanguageModel:
    model = job.load_model().requires_grad_(False)
    place(model, job.device, job.dtype)
    if not job.on_gpu:
        speed_up_linear_layers(model)
    return model


def _require_room(cache_tokens: int, max_length: int) -> None:
    if cache_tokens < max_length:
        raise UserError(
            f"The KV cache holds {cache_tokens} tokens, but one prompt and reply may take {max_length}. "
            "Raise engine.cache_tokens, or lower rollout.max_tokens or data.max_prompt_tokens."
        )
