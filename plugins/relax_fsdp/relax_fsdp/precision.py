"""Float32 master weights behind a model that computes in the job's precision, on one rank or sharded over many."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from relax_core.job import Job
from relax_core.modeling.placement import place


class Layout(Protocol):
    masters: list[Tensor]  # what the optimizer updates
    gradient_divisor: int  # what the sum over ranks has already been divided by

    def after_backward(self) -> None: ...

    def after_update(self) -> None: ...

    def master_of(self, parameter: Tensor) -> Tensor:
        """The most precise copy of a parameter."""

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a parameter or a norm. Every rank must ask at once."""


class Local:
    """One rank. The compute weights stay in place, so an engine can read them directly."""

    gradient_divisor = 1

    def __init__(self, scorer: nn.Module, job: Job) -> None:
        trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
        self._copies = [] if job.dtype == torch.float32 else trained
        self.masters: list[Tensor] = [p.detach().to(job.device, torch.float32, copy=True) for p in self._copies]
        self.masters = self.masters or list(trained)
        self._master_of: dict[Tensor, Tensor] = dict(zip(trained, self.masters, strict=True))
        place(scorer, job.device, job.dtype)

    def after_backward(self) -> None:
        for copy, master in zip(self._copies, self.masters, strict=False):
            if copy.grad is not None:
                master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
                copy.grad = None

    @torch.no_grad()
    def after_update(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, self.masters)  # type: ignore[arg-type]

    def master_of(self, parameter: Tensor) -> Tensor:
        return self._master_of.get(parameter, parameter)

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach()


class Sharded:
    """Several ranks. FSDP2 keeps the float32 shards, and gathers a block in compute precision when it runs."""

    def __init__(self, scorer: nn.Module, blocks: Sequence[nn.Module], job: Job, replicas: int = 1) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        from relax_fsdp.mesh import mesh_of

        mesh = mesh_of(job.ranks, replicas)
        policy = MixedPrecisionPolicy(job.dtype, torch.float32, cast_forward_inputs=False)
        sharded: set[nn.Parameter] = set()
        # A block at a time, so that no rank ever holds the whole model in float32.
        for module in (*blocks, scorer):
            for parameter in set(module.parameters()) - sharded:
                dtype = torch.float32 if parameter.requires_grad else job.dtype
                parameter.data = parameter.data.to(job.device, dtype, copy=True)
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            sharded.update(module.parameters())
        self.masters: list[Tensor] = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
        self.gradient_divisor = job.ranks.size

    def after_backward(self) -> None:
        pass

    def after_update(self) -> None:
        pass

    def master_of(self, parameter: Tensor) -> Tensor:
        return parameter

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
