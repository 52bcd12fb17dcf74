"""Weight sync by torch.distributed: NCCL to servers on GPUs, gloo to those on CPUs."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils import cached_file

from relax_core import UserError, option
from relax_core.builtin.sglang.delivery import Delivery
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.builtin.sglang.server import Server, ServerError
from relax_core.builtin.sglang.sources import LOOPBACK
from relax_core.errors import describe
from relax_core.export.shards import Shards
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.weight_sync import WeightSync

# For a server to join a group, or to take one bucket.
PATIENCE = timedelta(minutes=5)


@dataclass
class Broadcast(WeightSync):
    bucket_mb: float = option(256.0, "Weights travel in buckets of this size, which each GPU needs room for.", above=0)

    def __post_init__(self) -> None:
        self._channels: WeakKeyDictionary[Server, Channel] = WeakKeyDictionary()

    def check(self, engines: EngineFactory) -> None:
        if not isinstance(engines, Sglang):
            raise UserError("weight_sync.name=broadcast needs engine.name=sglang.")
        if engines.is_remote:
            raise UserError(
                "weight_sync.name=broadcast reaches only servers on loopback, since torch's groups take no key. "
                "Use weight_sync.name=files."
            )

    def push(self, weights: Iterable[tuple[str, Tensor]], engine: Engine, version: int) -> None:
        assert isinstance(engine, SglangEngine), "check() comes first"
        named = _as_stored(engine.checked(weights), engine.job.model_path)
        buckets = list(_buckets(named, self.bucket_mb * 2**20))
        engine.publish(Buckets(buckets, self._channels, engine.job.device), version)


class Bucket(NamedTuple):
    contents: dict[str, Any]  # names, dtypes and shapes
    data: Tensor  # their bytes, in host memory

    @classmethod
    def of(cls, weights: dict[str, Tensor]) -> "Bucket":
        dtypes = [str(weight.dtype).removeprefix("torch.") for weight in weights.values()]
        contents = {"names": list(weights), "dtypes": dtypes, "shapes": [list(x.shape) for x in weights.values()]}
        return cls(contents, torch.cat([weight.flatten().view(torch.uint8) for weight in weights.values()]).cpu())


class Buckets(Delivery):
    def __init__(
        self, buckets: list[Bucket], channels: "WeakKeyDictionary[Server, Channel]", device: torch.device
    ) -> None:
        self._buckets, self._channels, self._device = buckets, channels, device

    async def send(self, server: Server, label: str) -> None:
        if server not in self._channels:
            self._channels[server] = await Channel.to(server, self._device)
        channel = self._channels[server]
        await server.post("/begin_weight_update")
        for bucket in self._buckets:
            last = {"weight_version": label, "flush_cache": True} if bucket is self._buckets[-1] else {}
            body = {**bucket.contents, "group_name": channel.name, "load_format": "flattened_bucket"}
            await asyncio.gather(
                server.post("/update_weights_from_distributed", **body | {"flush_cache": False} | last),
                _in_thread(partial(channel.send, bucket.data)),
            )
        await server.post("/end_weight_update")

    def discard(self) -> None:
        self._buckets = []


class Channel(NamedTuple):
    """A group of the trainer and one server. In a group of all servers, one that died would hang the others."""

    name: str
    group: Any
    device: torch.device

    @classmethod
    async def to(cls, server: Server, trainer_device: torch.device) -> "Channel":
        device = trainer_device if server.settings["device"] == "cuda" else torch.device("cpu")
        name, size = f"relax-{secrets.token_hex(6)}", 1 + server.settings["tp_size"]
        if server.settings["dp_size"] * server.settings["pp_size"] > 1 or device.type != server.settings["device"]:
            raise UserError(f"weight_sync.name=broadcast does not fit the devices of {server.url}. Use files.")
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store: dist.Store = dist.TCPStore(
            LOOPBACK, port, size, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        # The prefixes that torch adds on the server's side.
        for prefix in (name, f"{name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        backend, join = BACKENDS[device.type]
        server.farewells.append(("/destroy_weights_update_group", {"group_name": name}))
        body = {"master_address": LOOPBACK, "master_port": port, "rank_offset": 1, "world_size": size}
        _, group = await asyncio.gather(
            server.post("/init_weights_update_group", **body, group_name=name, backend=backend),
            _in_thread(partial(join, store, size)),
        )
        return cls(name, group, device)

    def send(self, data: Tensor) -> None:
        self.group.broadcast([data.to(self.device)], dist.BroadcastOptions()).wait()
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _join_gloo(store: dist.Store, size: int) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], PATIENCE
    return gloo(store, 0, size, options)


def _join_nccl(store: dist.Store, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    return nccl(store, 0, size, PATIENCE)


BACKENDS = {"cpu": ("gloo", _join_gloo), "cuda": ("nccl", _join_nccl)}


async def _in_thread(call: Callable[[], Any]) -> Any:
    """A daemon thread, since a call to a server that is lost blocks until its timeout."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(ServerError(f"The broadcast failed. {describe(error)}"))

    threading.Thread(target=run, name="broadcast", daemon=True).start()
    return await asyncio.wrap_future(future)


def _buckets(weights: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[Bucket]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        # With one dtype in a bucket, every tensor in it is aligned.
        if held and (size + weight.nbytes > limit or weight.dtype != next(iter(held.values())).dtype):
            yield Bucket.of(held)
            held, size = {}, 0
        held[name] = weight.detach()
        size += weight.nbytes
    yield Bucket.of(held)


def _as_stored(weights: Iterable[tuple[str, Tensor]], path: str) -> Iterator[tuple[str, Tensor]]:
    """SGLang is known to load the checkpoint's names, and would skip any other without a word."""
    stored = _stored_shapes(path)
    for name, weight in weights:
        if stored.get(name) != tuple(weight.shape):
            raise UserError(
                f"weight_sync.name=broadcast cannot send {name}, which the checkpoint holds under another name or "
                "shape. Use weight_sync.name=files."
            )
        yield name, weight


@cache
def _stored_shapes(path: str) -> dict[str, tuple[int, ...]]:
    return Shards.of(Path(cached_file(path, "config.json", local_files_only=True)).parent).tensors()
