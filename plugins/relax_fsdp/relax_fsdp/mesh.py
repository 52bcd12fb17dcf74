"""Which ranks share out one copy of the model."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from relax_core.ranks import Ranks


@cache
def mesh_of(ranks: Ranks, replicas: int) -> DeviceMesh:
    """Neighbouring ranks make a replica, so that with one for each node only gradients leave the node."""
    if replicas == 1:
        return init_device_mesh(ranks.device.type, (ranks.size,))
    grid = torch.arange(ranks.size).view(replicas, -1)
    # By hand, since a mesh's own groups would not have the run's timeout.
    groups: Any = [dist.new_subgroups_by_enumeration(lines.tolist(), ranks.timeout)[0] for lines in (grid.T, grid)]
    return DeviceMesh.from_group(groups, ranks.device.type, grid, mesh_dim_names=("replica", "shard"))
