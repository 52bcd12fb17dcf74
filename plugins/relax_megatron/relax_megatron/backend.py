"""Micro-batches in, updated weights out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from relax_core.interfaces.backend import ADAPTER_FOLDER, Backend, Objective, Observer
from relax_core.job import Job
from relax_core.modeling.forest import filler
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.modeling.packing import MicroBatch, Packing
from relax_core.modeling.placement import CPU_TOKENS, fitting_tokens, parked
from relax_core.modeling.scorer import take
from relax_core.samples import Sample, upload
from relax_megatron.bridge import bridge_of
from relax_megatron.export import export_model
from relax_megatron.layout import Settings, groups_of
from relax_megatron.lora import adapters_of
from relax_megatron.model import ShardedModel
from relax_megatron.mtp import mtp_of
from relax_megatron.optimizer import Optimizer
from relax_megatron.pipeline import Outputs, Pipeline, Turn
from relax_megatron.replay import add_replay


class MegatronBackend(Backend):
    def __init__(self, settings: Settings, job: Job, head: Head, reference: bool) -> None:
        self._job, self._groups = job, groups_of(job.ranks, settings)
        job.classes = head.classes or job.classes
        bridge = bridge_of(job, head.classes)
        self._adapters = adapters_of(job, bridge)
        self._has_reference, self._frozen = reference, None
        if reference and not self._adapters:
            base = job.for_reference()
            self._frozen = ShardedModel(
                base, settings, self._groups, bridge_of(base, head.classes), deepcopy(head), None
            )
            for stage in self._frozen.stages:
                stage.requires_grad_(False)
        is_policy = isinstance(head, LogProbHead)
        self._mtp = mtp_of(job, bridge) if is_policy else None
        self._model = ShardedModel(job, settings, self._groups, bridge, head, self._adapters, self._mtp)
        if is_policy and job.replays_routing and job.model.experts:
            add_replay(self._model.stages, job.model.experts)
        self._optimizer = Optimizer(job, self._model)
        self._pipeline = Pipeline(job, settings, self._groups)
        self._readable: Callable[[Tensor], Tensor] | None = None

        budget = CPU_TOKENS
        if job.on_gpu:
            budget = min(job.ranks.gather([fitting_tokens(self._model.activation_bytes())])) * settings.cp
        self.packing = Packing(settings.micro_batch_tokens or budget, True, job.device)
        if job.compiles:
            self._warm_up()

    def accumulate(self, micro_batches: Iterable[MicroBatch], objective: Objective) -> None:
        def loss_of(references: dict[Turn, Outputs], turn: Turn, outputs: Outputs) -> Tensor:
            return objective(_laid_out(outputs | references.pop(turn, {}), turn), turn.tokens.inputs.batch)

        for turns in self._pipeline.rounds(micro_batches, self.packing):
            self._pipeline.train(self._optimizer.stages, turns, partial(loss_of, self._reference(turns)))

    @torch.no_grad()
    def observe(self, micro_batches: Iterable[MicroBatch], observer: Observer, *, reference: bool = True) -> None:
        replica, device = self._groups.replica, self._job.device
        for turns in self._pipeline.rounds(micro_batches, self.packing):
            references = self._reference(turns) if reference else {}
            predicted = self._pipeline.predict(self._model.stages, turns)
            found = [outputs | references.get(turn, {}) for turn, outputs in predicted.items()]
            if replica.size > 1:
                # As arrays: once megatron-core is imported, no tensor can be unpickled.
                arrays = tree_map(lambda x: x.cpu().numpy(), found if self._groups.stage.is_first else [])
                found = tree_map(lambda x: upload(x, device), replica.gather(arrays))
            for turn, outputs in zip(turns, found, strict=True):
                if turn.owner == replica.rank:
                    observer(_laid_out(outputs, turn), turn.tokens.inputs.batch)

    def finish_gradient(self, scale: float) -> float:
        return self._optimizer.finish_gradient(scale)

    def apply_gradient(self, lr: float) -> None:
        self._optimizer.apply_gradient(lr)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        if not self._job.on_gpu:
            yield
            return
        kept = [*self._model.placements, *(self._frozen.placements if self._frozen else ()), *self._optimizer.tensors()]
        gradients = self._optimizer.gradients()
        pending = [gradient for gradient in gradients if gradient.any()]
        try:
            with parked(kept + pending, zeros=gradients) as self._readable:
                yield
        finally:
            self._readable = None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._model.names:
            weight = self._whole(name)
            yield name, self._adapters.merged(name, weight, self._whole).to(weight.dtype) if self._adapters else weight

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return self._adapters.in_peft_form(self._whole) if self._adapters else iter(())

    def state(self) -> dict[str, Tensor]:
        return self._optimizer.state()

    def restore(self, fill: Callable[[dict[str, Tensor]], None]) -> None:
        fill(self.state())
        self._optimizer.after_restore()

    def export(self, folder: Path) -> None:
        bridge, optimizer = self._model.bridge, self._optimizer
        export_model(self._job, bridge.outline, self._adapters, optimizer.trained, optimizer.exact, folder)
        if self._adapters:
            self._adapters.write(optimizer.exact, folder / ADAPTER_FOLDER)
        if self._mtp:
            self._mtp.write(optimizer.exact, folder)

    def _whole(self, name: str) -> Tensor:
        return self._model.whole(name, self._readable)

    def _reference(self, turns: list[Turn]) -> dict[Turn, Outputs]:
        if not self._has_reference:
            return {}
        if self._adapters:
            with self._adapters.off(), _for_reference(turns):
                predicted = self._pipeline.predict(self._model.stages, turns)
        else:
            assert self._frozen
            predicted = self._pipeline.predict(self._frozen.stages, turns)
        return {turn: {f"reference/{name}": x for name, x in outputs.items()} for turn, outputs in predicted.items()}

    def _warm_up(self) -> None:
        """Compile before an engine's thread runs. The kernels are tuned for the first size, so that is the largest."""
        for tokens in (max(self.packing.budget, 512) * 3 // 4, 256):
            samples = [Sample(ids, np.arange(len(ids)) >= len(ids) // 2) for ids in filler(tokens)]
            self.accumulate(
                [self.packing.of(samples)] * self._groups.replica.is_first,
                lambda outputs, _: torch.stack([values.sum() for values in outputs.values()]).sum(),
            )
        self._optimizer.clear_gradient()


@contextmanager
def _for_reference(turns: list[Turn]) -> Iterator[None]:
    for turn in turns:
        turn.tokens.for_reference = True
    yield
    for turn in turns:
        turn.tokens.for_reference = False


def _laid_out(outputs: Outputs, turn: Turn) -> Outputs:
    return {name: take(values, turn.tokens.inputs.layout) for name, values in outputs.items()}
