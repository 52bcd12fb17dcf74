"""Weight sync through memory that the servers share with a rank on their machine."""

import os
import socket
import tempfile
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from relax_core import UserError
from relax_core.builtin.sglang.delivery import Delivery, Parcel, Weights, for_loader, in_session
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.builtin.sglang.layout import Layout, Snapshot
from relax_core.builtin.sglang.program import MEMORY_LOADER
from relax_core.builtin.sglang.sync import ServerSync
from relax_core.ranks import Ranks

SHARED_MEMORY = "/dev/shm"


@dataclass
class Shared(ServerSync):
    def check_servers(self, engines: Sglang) -> None:
        if engines.is_remote or (engines.job.launcher.spans_machines and not engines.colocated):
            raise UserError(
                "weight_sync.name=shared reaches only servers on the ranks' machines. Use broadcast or delta."
            )

    def delivery(self, engine: SglangEngine) -> Delivery:
        return SharedMemory(engine.layout, engine.job.ranks)


class SharedMemory(Delivery):
    """The first rank of each machine holds the memory. It has no name in any folder, so it ends with its rank."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self._layout, self._ranks, self._snapshot = layout, ranks, None
        self._file, host = tempfile.TemporaryFile(dir=SHARED_MEMORY), socket.gethostname()  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._paths = dict(reversed(ranks.gather([(host, path)])))
        with ranks.failing_together():
            if self._paths[host] == path:
                self._reserve(layout.size * layout.dtype.itemsize)
                self._snapshot = Snapshot(torch.from_file(path, shared=True, size=layout.size, dtype=layout.dtype))

    def pack(self, weights: Weights) -> Iterable[Parcel]:
        if self._snapshot:
            for name, weight in self._layout.stored(weights):
                self._snapshot.keep(name, weight)
        deque(weights, 0)
        self._ranks.gather([])  # Every machine has all of it.
        return self.again() if self._ranks.is_first else []

    def again(self) -> Iterable[Parcel]:
        assert self._snapshot
        places = [(name, weight.shape, weight.storage_offset()) for name, weight in self._snapshot.weights.items()]
        about = {"paths": self._paths, "dtype": self._layout.dtype_name, "weights": places}
        return in_session([for_loader(MEMORY_LOADER, about, torch.zeros(1))])

    def close(self) -> None:
        self._snapshot = None
        self._file.close()

    def _reserve(self, size: int) -> None:
        """Now, since a write to memory that is not there would kill the process."""
        try:
            os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            need = f"weight_sync.name=shared needs {size / 2**30:.1f} GiB in {SHARED_MEMORY}"
            raise UserError(f"{need}: {error.strerror}. Enlarge it, as by Docker's --shm-size, or use delta.") from None
