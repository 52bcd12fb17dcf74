"""Weight sync by torch.distributed: NCCL to servers on GPUs, gloo to those on CPUs."""

import asyncio
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relax_core import UserError, option
from relax_core.builtin.sglang.delivery import Delivery, Parcel, Weights, in_session, ranks_of
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.factory import Sglang
from relax_core.builtin.sglang.layout import Snapshot
from relax_core.builtin.sglang.sync import ServerSync
from relax_core.errors import describe
from relax_core.serving.pool import Crew
from relax_core.serving.router import Step
from relax_core.serving.server import Server, ServerError
from relax_core.serving.sources import is_loopback

# For servers to join a group, or to take one bucket.
PATIENCE = timedelta(minutes=5)
UNREACHABLE = (
    "weight_sync.name=broadcast reaches only servers on loopback or started by the launcher, since torch's groups "
    "take no key. Use weight_sync.name=delta or files."
)


@dataclass
class Broadcast(ServerSync):
    bucket_mb: float = option(256.0, "Weights travel in buckets of this size. A GPU needs room for three.", above=0)

    def check_servers(self, engines: Sglang) -> None:
        if engines.is_remote:
            raise UserError(UNREACHABLE)
        apart = engines.gpus or engines.gpus_each or engines.urls or engines.job.launcher.spans_machines
        if engines.job.on_gpu and (engines.colocated or not apart):
            raise UserError("NCCL cannot send to the GPU that it sends from. Use weight_sync.name=shared.")
        # SGLang turns this off, and both ends of a connection must agree.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")

    def delivery(self, engine: SglangEngine) -> Delivery:
        return Buckets(engine, self.bucket_mb * 2**20)


class Buckets(Delivery):
    """Each bucket goes once, to one group of all servers, while the trainer gathers the next."""

    def __init__(self, engine: SglangEngine, limit: float) -> None:
        self._job, self._layout, self._limit = engine.job, engine.layout, limit
        self._snapshot: Snapshot | None = None
        self._groups: dict[frozenset[Server], Group] = {}

    def pack(self, weights: Weights) -> Iterator[Parcel]:
        snapshot = self._snapshot = self._snapshot or Snapshot.private(self._layout)

        def parcels() -> Iterator[Parcel]:
            for bucket in _buckets(self._layout.stored(weights), self._limit):
                yield self._parcel(bucket)
                for name, weight in bucket.items():
                    snapshot.keep(name, weight)

        yield from in_session(parcels())

    def again(self) -> Iterator[Parcel]:
        assert self._snapshot
        return in_session(map(self._parcel, _buckets(self._snapshot.weights.items(), self._limit)))

    def close(self) -> None:
        for group in self._groups.values():
            group.abort()

    def _parcel(self, bucket: dict[str, Tensor]) -> Parcel:
        data = torch.cat([weight.flatten() for weight in bucket.values()]).view(torch.uint8)
        if data.is_cuda:  # Another thread sends it, on another stream.
            torch.cuda.current_stream(data.device).synchronize()
        contents = {"names": list(bucket), "dtypes": [self._layout.dtype_name] * len(bucket)}
        body = contents | {"shapes": [x.shape for x in bucket.values()], "load_format": "flattened_bucket"}

        async def send(crew: Crew) -> None:
            if group := await self._group_of(crew):
                route, name = "/update_weights_from_distributed", group.name
                await group.together(
                    crew,
                    lambda server: server.post(route, **body, group_name=name, flush_cache=False),
                    partial(group.send, data),
                )

        return send

    async def _group_of(self, crew: Crew) -> "Group | None":
        """A new one whenever the servers are not those of the last update."""
        if (servers := frozenset(crew.servers)) and servers not in self._groups:
            for members in [each for each in self._groups if each & servers or all(x.lost.done() for x in each)]:
                (old := self._groups.pop(members)).abort()
                await crew.each(old.leave)
            if crew.servers:
                group = Group(crew.servers, self._job.launcher.address(), self._job.device)
                self._groups[frozenset(crew.servers)] = group
                await group.together(crew, group.invite, group.join)
        return self._groups.get(frozenset(crew.servers))


class Group:
    def __init__(self, servers: list[Server], address: str, device: torch.device) -> None:
        self.name, self._address = f"relax-{secrets.token_hex(6)}", address
        self._device = device if servers[0].settings["device"] == "cuda" else torch.device("cpu")
        for server in servers:
            if server.settings["device"] != self._device.type:
                raise UserError(
                    f"weight_sync.name=broadcast does not fit the devices of {server.url}. Use delta or files."
                )
            if is_loopback(f"//{address}") and not is_loopback(server.url):
                raise UserError(UNREACHABLE)
        *offsets, self._size = accumulate(map(ranks_of, servers), initial=1)
        self._offsets = dict(zip(servers, offsets, strict=True))
        self._farewell = ("/destroy_weights_update_group", {"group_name": self.name})
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((address, 0))
        self._port = listener.getsockname()[1]
        self._store: dist.Store = dist.TCPStore(
            address, self._port, self._size, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        # The prefixes that torch adds on the servers' side.
        for prefix in (self.name, f"{self.name}/", f"{self._device.type}/"):
            self._store = dist.PrefixStore(prefix, self._store)
        self._backend, self._make = BACKENDS[self._device.type]
        self._group: Any = None

    async def together(self, crew: Crew, theirs: Step, ours: Callable[[], None]) -> None:
        """A collective call. If one server fails, the others would wait for it for good, so all leave the pool."""
        lost: list[asyncio.Future[Any]] = [server.lost for server in crew.servers]
        both = asyncio.gather(crew.each(theirs), _in_thread(ours))
        await asyncio.wait([both, *lost], return_when=asyncio.FIRST_COMPLETED)
        if failure := next((each.result() for each in lost if each.done()), None) or both.exception():
            crew.dismiss(ServerError(f"A broadcast failed. {describe(failure)}"))
            for call in (both, _in_thread(self.abort)):
                call.add_done_callback(asyncio.Future.exception)

    async def invite(self, server: Server) -> None:
        server.farewells.append(self._farewell)
        await server.post(
            "/init_weights_update_group", master_address=self._address, master_port=self._port, backend=self._backend,
            rank_offset=self._offsets[server], world_size=self._size, group_name=self.name,
        )  # fmt: skip

    async def leave(self, server: Server) -> None:
        if self._farewell in server.farewells:
            server.farewells.remove(self._farewell)
            await server.post(self._farewell[0], **self._farewell[1])

    def join(self) -> None:
        self._group = self._make(self._store, self._size, self._address)

    def send(self, data: Tensor) -> None:
        on_gpu = self._device.type == "cuda"
        with torch.cuda.stream(stream := torch.cuda.Stream(self._device) if on_gpu else None):
            self._group.broadcast([data.to(self._device)], dist.BroadcastOptions()).wait()
        if stream:
            stream.synchronize()

    def abort(self) -> None:
        group, self._group = self._group, None
        if group:
            group.abort()


def _gloo(store: dist.Store, size: int, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], PATIENCE
    return gloo(store, 0, size, options)


def _nccl(store: dist.Store, size: int, address: str) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    return nccl(store, 0, size, PATIENCE)


BACKENDS = {"cpu": ("gloo", _gloo), "cuda": ("nccl", _nccl)}


def _in_thread(call: Callable[[], None]) -> "asyncio.Future[None]":
    """A daemon thread, since a call to a server that is lost blocks until its timeout."""
    future = Future[None]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            call()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="broadcast", daemon=True).start()
    return asyncio.wrap_future(future)


def _buckets(weights: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        if held and size + weight.nbytes > limit:
            yield held
            held, size = {}, 0
        held[name] = weight
        size += weight.nbytes
    yield held
