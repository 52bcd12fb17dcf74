"""Micro-batches in, updated weights out."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from relax_core import UserError, option
from relax_core.export.model import dtypes_of
from relax_core.interfaces.backend import (
    ADAPTER_FOLDER,
    Backend,
    BackendFactory,
    Learner,
    SizedWork,
    Workload,
    WorkloadBackend,
)
from relax_core.interfaces.bridge import LanguageModel, Model
from relax_core.job import Job
from relax_core.modeling.compiling import compile_blocks
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.modeling.forest import ROW_BLOCK, filler
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.modeling.packing import MicroBatch, Packing
from relax_core.modeling.placement import CPU_TOKENS, GPU_TOKENS, fitting_tokens, parked
from relax_core.modeling.routing import Routing
from relax_core.modeling.scorer import Scorer
from relax_core.modeling.targets import target_layers
from relax_core.samples import Batch, Sample
from relax_fsdp.export import Export
from relax_fsdp.precision import Layout, Local, Sharded

if TYPE_CHECKING:
    from relax_fsdp.lora import Adapters

MOST_ACTIVATION_BYTES, USUAL_ACTIVATION_BYTES = 160, 64  # for each token, block and hidden unit

Outputs = dict[str, Tensor]


@dataclass
class Fsdp(BackendFactory):
    micro_batch_tokens: int | None = option(None, "Tokens in a micro-batch. Default: by free memory.", at_least=1)
    activation_checkpointing: bool = option(
        False, "Recompute each block in the backward pass. A sample over the token budget always is."
    )
    replicas: int = option(1, "Copies of the sharded model. With several, a lost rank costs one step.", at_least=1)

    def prepare(self, job: Job) -> None:
        if job.planned_ranks % self.replicas:
            raise UserError(f"backend.replicas={self.replicas} does not divide the run's {job.planned_ranks} ranks.")
        if job.config.model.mtp.depths:
            raise UserError("model.mtp.depths needs backend.name=megatron.")
        lora = job.config.model.lora
        if lora.rank and lora.targets and (outline := job.bridge.outline(job.model_path)):
            target_layers(outline, lora.targets)

    def start(self, job: Job, head: Head, *, reference: bool = False) -> Backend:
        job.has_replicas = self.replicas > 1
        return FsdpBackend(self, job, head, reference)

    def start_workload[Work: SizedWork](
        self, job: Job, workload: Workload[Work], *, reference: bool = False
    ) -> WorkloadBackend[Work]:
        job.has_replicas = self.replicas > 1
        return FsdpWorkload(self, job, workload, reference)

    def export_saved(
        self, job: Job, model: LanguageModel, read: Callable[[str], Tensor], folder: Path, *, adapter: bool
    ) -> None:
        base_dtypes, adapters = dtypes_of(model), _add_adapters(model, job)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.network.named_parameters()}

        def exact(parameter: Tensor) -> Tensor:
            return read(f"weights/{names[parameter]}") if parameter.requires_grad else parameter.to(job.dtype)

        export = Export(job, model, adapters, base_dtypes, exact)
        (export.write_adapter if adapter else export.write_model)(folder)


class Training[Work: SizedWork, Targets](Learner[Work, Targets]):
    """All that does not depend on the kind of model."""

    def __init__(self, settings: Fsdp, job: Job, load: Callable[[Job], Model], reference: bool) -> None:
        self._job, self._settings = job, settings
        self._model = load(job)
        self._base_dtypes = dtypes_of(self._model)
        self._adapters = _add_adapters(self._model, job)
        self._reference = self._load_reference(load) if reference else None
        self._scorer = self._runner(self._model)
        self._layout = _lay_out(self._scorer, self._model, job, settings.replicas)
        trained = [name for name, weight in self._scorer.named_parameters() if weight.requires_grad]
        names = (name.removeprefix("model.network.") for name in trained)
        self._masters = dict(zip(names, self._layout.masters, strict=True))
        self._recomputes = False
        for block in self._model.blocks():
            block.forward = partial(self._run_block, block.forward)

        optim = job.config.optim
        self._optimizer = torch.optim.AdamW(
            self._layout.masters, betas=(optim.beta1, optim.beta2), weight_decay=optim.weight_decay, fused=True
        )
        # Allocated now rather than at the first update, so that whatever is sized by free memory sees them.
        for master in self._layout.masters:
            master.grad = torch.zeros_like(master)
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[master] = {"step": torch.zeros((), device=job.device), **moments}
        self._gradient_is_zero = self._gradient_is_finite = True

    @property
    @abstractmethod
    def _budget(self) -> int: ...

    @abstractmethod
    def _runner(self, model: Any) -> nn.Module: ...

    @abstractmethod
    def _filler(self, tokens: int) -> Work: ...

    @abstractmethod
    def _targets(self, micro_batch: Work) -> Targets: ...

    def accumulate(self, micro_batches: Iterable[Work], objective: Callable[[Outputs, Targets], Tensor]) -> None:
        self._gradient_is_zero = False
        for micro_batch in self._in_step(micro_batches):
            outputs = self._forward(micro_batch or self._filler(1))
            self._backward(objective(outputs, self._targets(micro_batch)) if micro_batch else _nothing(outputs))

    @torch.no_grad()
    def observe(
        self, micro_batches: Iterable[Work], observer: Callable[[Outputs, Targets], object], *, reference: bool = True
    ) -> None:
        for micro_batch in self._in_step(micro_batches):
            outputs = (self._forward if reference else self._scorer)(micro_batch or self._filler(1))
            if micro_batch:
                observer(outputs, self._targets(micro_batch))

    def finish_gradient(self, scale: float) -> float:
        gradients = self._gradients()
        scale *= self._layout.gradient_divisor
        norm = scale * self._layout.whole(torch.nn.utils.get_total_norm(gradients)).item()
        self._gradient_is_finite = math.isfinite(norm)
        limit = self._job.config.optim.max_grad_norm
        torch._foreach_mul_(gradients, scale * limit / max(norm, limit))
        return norm

    def apply_gradient(self, lr: float) -> None:
        if self._gradient_is_finite:
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
            self._layout.after_update()
        self._optimizer.zero_grad(set_to_none=False)
        self._gradient_is_zero = True

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """The model's own weights stay, since `weights` reads them and an embedded engine may share them."""
        if not self._job.on_gpu:
            yield
            return
        own = set(self._scorer.parameters())
        kept = [tensor for tensor in self.state().values() if tensor not in own]
        kept += self._reference.parameters() if isinstance(self._reference, nn.Module) else ()
        kept += () if self._gradient_is_zero else self._gradients()
        with parked(map(_held_here, kept), zeros=map(_held_here, self._gradients())):
            yield

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        if self._adapters:
            return self._adapters.merged(self._whole)
        return ((name, self._whole(parameter)) for name, parameter in self._model.network.named_parameters())

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._adapters.tensors(self._whole).items() if self._adapters else ())

    def state(self) -> dict[str, Tensor]:
        state = {}
        for name, master in self._masters.items():
            state[f"weights/{name}"] = master
            state |= {f"{kind}/{name}": value for kind, value in self._optimizer.state[master].items()}
        return state

    def restore(self, fill: Callable[[dict[str, Tensor]], None]) -> None:
        fill(self.state())
        self._layout.after_update()

    def export(self, folder: Path) -> None:
        def exact(parameter: Tensor) -> Tensor:
            return self._layout.whole(self._layout.master_of(parameter))

        export = Export(self._job, self._model, self._adapters, self._base_dtypes, exact)
        export.write_model(folder)
        export.write_adapter(folder / ADAPTER_FOLDER)

    def _whole(self, parameter: Tensor) -> Tensor:
        return self._layout.whole(parameter.detach().to(self._job.dtype))

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self._layout.masters if master.grad is not None]

    def _load_reference(self, load: Callable[[Job], Model]) -> Callable[[Work], Outputs]:
        if self._adapters:
            return self._adapters.off()(self._run_as_reference)
        model = load(self._job.for_reference()).requires_grad_(False)
        frozen = self._runner(model)
        _lay_out(frozen, model, self._job, self._settings.replicas)
        return frozen

    def _run_as_reference(self, micro_batch: Work) -> Outputs:
        return self._scorer(micro_batch)

    def _in_step(self, micro_batches: Iterable[Work]) -> Iterator[Work | None]:
        """This rank's micro-batches, then None while another rank has more: all gather each block together."""
        remaining = iter(micro_batches)
        while self._job.ranks.any(bool(micro_batch := next(remaining, None))):
            self._recomputes = bool(micro_batch and micro_batch.tokens > self._budget + ROW_BLOCK)
            yield micro_batch

    def _forward(self, micro_batch: Work) -> dict[str, Tensor]:
        with torch.no_grad():
            reference = self._reference(micro_batch) if self._reference else {}
        return self._scorer(micro_batch) | {f"reference/{name}": values for name, values in reference.items()}

    def _backward(self, loss: Tensor) -> None:
        loss.backward()
        self._layout.after_backward()

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and (self._recomputes or self._settings.activation_checkpointing):
            return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return forward(*args, **kwargs)


class FsdpBackend(Training[MicroBatch, Batch], Backend):
    _model: LanguageModel

    def __init__(self, settings: Fsdp, job: Job, head: Head, reference: bool) -> None:
        self._head = head
        super().__init__(settings, job, head.load_model, reference)
        self.packing = Packing(settings.micro_batch_tokens or CPU_TOKENS, self._model.packs, job.device)
        if job.on_gpu:
            fitting = self._warm_up()
            self.packing = replace(self.packing, budget=settings.micro_batch_tokens or fitting)

    @property
    def _budget(self) -> int:
        return self.packing.budget

    def _runner(self, model: LanguageModel) -> Scorer:
        job, head = self._job, self._head
        # Only the policy replays: a critic and a reference are other models.
        if model is not self._model:
            return Scorer(model, deepcopy(head), compiles=job.compiles)
        experts = job.model.experts if job.replays_routing and isinstance(head, LogProbHead) else None
        return Scorer(model, head, compiles=job.compiles, routing=Routing(model, experts) if experts else None)

    def _run_as_reference(self, micro_batch: MicroBatch) -> Outputs:
        return self._scorer(micro_batch, replays=False)

    def _targets(self, micro_batch: MicroBatch) -> Batch:
        return micro_batch.staged().batch

    def _filler(self, tokens: int) -> MicroBatch:
        return self.packing.of([Sample(ids, np.arange(len(ids)) >= len(ids) // 2) for ids in filler(tokens)])

    def _warm_up(self) -> int:
        """Compile, and return how many tokens' activations fit, from the memory that two sizes take."""
        held = {}
        # The compiler tunes its kernels for the first size, so that is as large as is sure to fit.
        most_bytes = MOST_ACTIVATION_BYTES * self._model.hidden_size * max(1, len(self._model.blocks()))
        large = min(fitting_tokens(most_bytes), self._settings.micro_batch_tokens or GPU_TOKENS)
        for tokens in (max(large, 512), 256):
            outputs = self._forward(self._filler(tokens))
            held[tokens] = torch.cuda.memory_allocated()
            self._backward(_nothing(outputs))
            del outputs
        bytes_per_token = max(1, (held[max(held)] - held[min(held)]) / (max(held) - min(held)))
        return fitting_tokens(bytes_per_token)


class FsdpWorkload[Work: SizedWork](Training[Work, Work], WorkloadBackend[Work]):
    def __init__(self, settings: Fsdp, job: Job, workload: Workload[Work], reference: bool) -> None:
        self._workload = workload
        self._given: dict[Tensor, Tensor] = {}
        super().__init__(settings, job, Job.load_model, reference)

    @cached_property
    def budget(self) -> int:  # type: ignore[override]
        """Settled at its first use, by when an engine on this GPU holds its weights."""
        settings, blocks = self._settings, len(self._model.blocks())
        recomputing = USUAL_ACTIVATION_BYTES + self._job.dtype.itemsize * blocks  # one block, and each one's input
        held = recomputing if settings.activation_checkpointing else USUAL_ACTIVATION_BYTES * blocks
        fitting = fitting_tokens(held * self._model.hidden_size) if self._job.on_gpu else CPU_TOKENS
        return settings.micro_batch_tokens or fitting

    def masters(self) -> dict[str, Tensor]:
        return self._masters

    @contextmanager
    def giving(self, masters: Mapping[str, Tensor]) -> Iterator[None]:
        self._given = {master: masters[name] for name, master in self._masters.items()}
        try:
            yield
        finally:
            self._given = {}

    @property
    def _budget(self) -> int:
        return self.budget

    def _whole(self, parameter: Tensor) -> Tensor:
        return super()._whole(self._given.get(self._layout.master_of(parameter), parameter))

    def _runner(self, model: Model) -> nn.Module:
        return self._workload.runner(model)

    def _filler(self, tokens: int) -> Work:
        return self._workload.filler(self._model)

    def _targets(self, micro_batch: Work) -> Work:
        return micro_batch


def _add_adapters(model: Model, job: Job) -> "Adapters | None":
    if not job.config.model.lora.rank:
        return None
    from relax_fsdp.lora import Adapters

    return Adapters(model, job)


def _lay_out(scorer: nn.Module, model: Model, job: Job, replicas: int) -> Layout:
    if job.compiles:
        compile_blocks(model)
    if not job.on_gpu:
        speed_up_linear_layers(scorer)
    return Local(scorer, job) if job.ranks.size == 1 else Sharded(scorer, model.blocks(), job, replicas)


def _held_here(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def _nothing(outputs: dict[str, Tensor]) -> Tensor:
    """A loss with no gradient that still goes through every block."""
    return torch.stack([values.sum() for values in outputs.values()]).sum() * 0
