"""The processes of a run: one by default, several with run.ranks or under torchrun."""

import atexit
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from relax_core.errors import RunError, UserError


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    timeout: timedelta | None = None  # for every call that waits for another rank
    group: dist.ProcessGroup | None = None  # the default one, if None

    @classmethod
    def from_environment(cls, timeout: timedelta | None = None) -> "Ranks":
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(0, 1, device)
        if not dist.is_initialized():
            _connect("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout or dist.default_pg_timeout)
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size(), device, timeout)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of a list that every rank holds."""
        return items[self.rank :: self.size]

    def gather[T](self, items: Sequence[T]) -> list[T]:
        """Every rank's items, in rank order."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, list(items), self.group)
        return [item for part in parts for item in part]

    def gather_on_first[T](self, items: Sequence[T]) -> list[T]:
        """The same on the first rank, and nothing on the others."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(list(items), parts or None, dst=0, group=self.group)
        return [item for part in parts for item in part]

    def on_first[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the first rank alone. Every rank gets its result, or its error."""
        with self.failing_together():
            result = [function()] if self.is_first else []
        return self.gather(result)[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block ends in a UserError or a RunError on one rank, it does on all."""
        errors: list[Exception] = []
        try:
            yield
        except (UserError, RunError) as error:
            errors.append(error)
        if errors := errors + self.gather(errors):
            raise errors[0]

    def for_another_thread(self) -> "Ranks":
        """The same ranks, on a connection of their own: two threads' calls have no common order."""
        group: Any = dist.new_group(backend="gloo") if self.size > 1 else None
        return replace(self, group=group)

    def any(self, flag: bool) -> bool:
        return any(self.gather([flag]))

    def sum(self, values: Mapping[str, float]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self.gather([dict(values)]):
            total.update(part)
        return total


def _connect(backend: str, timeout: timedelta) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun keeps its store over a restart, with the dead ranks' addresses. Each node counts restarts for itself.
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_node else None
    store = dist.PrefixStore(f"attempt-{attempt or 0}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
