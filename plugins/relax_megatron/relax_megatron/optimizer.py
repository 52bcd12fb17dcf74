"""Megatron's gradient buffers and distributed optimizer, with their state under transformers' names."""

import math
from dataclasses import replace

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule
from torch import Tensor

from relax_core.checkpoints.pieces import Pieces
from relax_core.job import Job
from relax_megatron.cpu import pass_as_cuda
from relax_megatron.model import ShardedModel, Span

MOMENTS = ("exp_avg", "exp_avg_sq")


def with_gradient_buffers(model: MegatronModule, groups: ProcessGroupCollection) -> DistributedDataParallel:
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    layout = DistributedOptimizer.compute_full_param_layout(
        trained, None, groups.dp_cp.size(), settings, groups.expt_dp.size()
    )
    return DistributedDataParallel(model.config, settings, model, pg_collection=groups, full_param_layout=layout)


class Optimizer:
    """Each data-parallel rank has the float32 masters and moments of one stretch of the flattened parameters."""

    def __init__(self, job: Job, model: ShardedModel) -> None:
        self._job, self._model, optim = job, model, job.config.optim
        self.stages = [with_gradient_buffers(stage, model.groups) for stage in model.stages]
        for stage in () if job.on_gpu else model.stages:
            pass_as_cuda(stage)
        config = OptimizerConfig(
            lr=0.0, weight_decay=optim.weight_decay, adam_beta1=optim.beta1, adam_beta2=optim.beta2,
            bf16=model.config.bf16, params_dtype=job.dtype, use_distributed_optimizer=True,
        )  # fmt: skip
        with torch.no_grad():
            # No overrides, since by default it would spare norms and biases the weight decay.
            self._optimizer = get_megatron_optimizer(
                config, self.stages, {}, use_gloo_process_groups=False, pg_collection=model.groups
            )
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]

        self._masters: list[Span] = []
        self._states: list[dict[str, Tensor]] = []
        for part in self._parts:
            for parameter in part.model_param_group_index_map:
                master = part._get_main_param_and_optimizer_states(parameter)["param"]
                self._masters.append(Span(parameter, part._get_model_param_range_map(parameter)["param"].start, master))
                # Allocated now rather than at the first update, so that whatever is sized by free memory sees them.
                state = {name: torch.zeros_like(master) for name in MOMENTS} | {"step": master.new_zeros(())}
                part.optimizer.state[master] = state
                self._states.append(state)
            for group in part.param_groups:
                group["fused"] = True
        self._steps = torch.zeros(())
        self._gradient_is_finite = True
        self._own = model.boxes(self._detached("weights"), copies=False)
        self.trained = set(job.ranks.gather(list(self._own)))
        if job.dtype != torch.float32:
            model.load(self._detached("weights"))  # The checkpoint may hold more digits than the compute weights.

    def finish_gradient(self, scale: float) -> float:
        finalize_model_grads(self.stages, pg_collection=self._model.groups)
        for part in self._parts:
            part.prepare_grads()
        gradients = {span: span.values.grad for span in self._masters if span.values.grad is not None}
        counted = [value for span, value in gradients.items() if not self._model.placements[span.parameter].is_copy]
        squares = self._job.ranks.gather([torch.nn.utils.get_total_norm(counted).item() ** 2])
        norm, limit = scale * math.sqrt(sum(squares)), self._job.config.optim.max_grad_norm
        self._gradient_is_finite = math.isfinite(norm)
        if gradients:
            torch._foreach_mul_(list(gradients.values()), scale * limit / max(norm, limit))
        return norm

    def apply_gradient(self, lr: float) -> None:
        if self._gradient_is_finite:
            for part in self._parts:
                for group in part.param_groups:
                    group["lr"] = lr
            self._optimizer.step_with_ready_grads()
            self._steps += 1
        self.clear_gradient()

    def clear_gradient(self) -> None:
        for stage in self.stages:
            stage.zero_grad_buffer()

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {f"step/{name}": self._steps for name in sorted(self.trained)}
        for kind in ("weights", *MOMENTS):
            for name, boxes in self._model.boxes(self._detached(kind)).items():
                state[f"{kind}/{name}"] = Pieces(self._model.shapes[name], boxes)
        return state

    def after_restore(self) -> None:
        # torch's AdamW counts the steps of each tensor, and Transformer Engine's those of each group.
        for state in self._states:
            state["step"].fill_(self._steps)
        for part in self._parts:
            for group in part.param_groups:
                group["step"] = int(self._steps)
        for span in self._detached("weights"):
            span.parameter.detach().view(-1)[span.first : span.first + len(span.values)] = span.values
        for stage in self.stages:
            stage.start_param_sync(force_sync=True)

    def exact(self, name: str) -> Tensor:
        """All of a weight, from its masters if it has any. Every rank must ask at once."""
        if name not in self.trained:
            return self._model.whole(name)
        return self._model.assembled(name, self._own.get(name, {}), torch.float32)

    def tensors(self) -> list[Tensor]:
        return [span.values for kind in ("weights", *MOMENTS) for span in self._detached(kind)]

    def gradients(self) -> list[Tensor]:
        return [buffer.grad_data for stage in self.stages for buffer in stage.buffers + stage.expert_parallel_buffers]

    def _detached(self, kind: str) -> list[Span]:
        pairs = zip(self._masters, self._states, strict=True)
        return [replace(span, values=state.get(kind, span.values).detach()) for span, state in pairs]
