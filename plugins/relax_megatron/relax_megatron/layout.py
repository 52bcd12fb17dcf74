"""How the ranks share out the model and the data."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from relax_core import option
from relax_core.ranks import Ranks


@dataclass
class Settings:
    tp: int = option(1, "Tensor parallelism: ranks that share each layer, and its tokens between them.", at_least=1)
    pp: int = option(1, "Pipeline parallelism: ranks that take the layers in turn.", at_least=1)
    interleave: int = option(1, "Separate runs of layers on each pipeline rank. More leave it idle less.", at_least=1)
    cp: int = option(1, "Context parallelism: ranks that share each micro-batch's tokens.", at_least=1)
    ep: int = option(1, "Expert parallelism: ranks of a pipeline stage that share out the experts.", at_least=1)
    micro_batch_tokens: int | None = option(None, "Tokens in a micro-batch. Default: by free memory.", at_least=1)
    activation_checkpointing: bool = option(
        False, "Recompute each layer in the backward pass. A sample over the token budget always is."
    )

    @property
    def stages(self) -> int:
        return self.pp * self.interleave


@dataclass(frozen=True)
class Groups:
    megatron: ProcessGroupCollection
    replica: Ranks  # those that run the same micro-batches
    stage: Ranks  # those of them that run the same layers


def groups_of(ranks: Ranks, layout: Settings) -> Groups:
    return _groups(ranks, layout.tp, layout.pp, layout.interleave, layout.cp, layout.ep)


@lru_cache(maxsize=1)  # megatron-core keeps one layout for the whole process.
def _groups(ranks: Ranks, tp: int, pp: int, interleave: int, cp: int, ep: int) -> Groups:
    if not dist.is_initialized():
        _connect_alone()
    parallel_state.destroy_model_parallel()
    timeout = ranks.timeout or dist.default_pg_timeout
    parallel_state.initialize_model_parallel(
        tp, pp, interleave if interleave > 1 else None, context_parallel_size=cp, expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1, create_gloo_process_groups=False,
        distributed_timeout_minutes=timeout.total_seconds() / 60,
    )  # fmt: skip
    if ranks.device.type == "cuda":
        model_parallel_cuda_manual_seed(0)  # Nothing is drawn, but Transformer Engine's layers ask for it.
    groups = ProcessGroupCollection.use_mpu_process_groups()
    replica = parallel_state.get_data_parallel_rank()
    return Groups(groups, _alike(ranks, replica), _alike(ranks, (replica, groups.pp.rank())))


def _connect_alone() -> None:
    """megatron-core needs a process group even on one rank. This one opens no socket, and copies nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)


def _alike(ranks: Ranks, key: object) -> Ranks:
    """The ranks that give the same key."""
    keys = ranks.gather([key])
    members = [[rank for rank, other in enumerate(keys) if other == one] for one in dict.fromkeys(keys)]
    group, _ = dist.new_subgroups_by_enumeration(members, ranks.timeout)
    assert isinstance(group, dist.ProcessGroup)
    return replace(ranks, rank=group.rank(), size=group.size(), group=group)
