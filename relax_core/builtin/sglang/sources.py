"""Where servers come from: a process that the run starts, or an address."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from relax_core.builtin.sglang.server import Refusal, Server, ServerError

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
LOOPBACK = "127.0.0.1"
# Without these, a server's own workers listen on every interface.
LOOPBACK_ONLY = {"SGLANG_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ATTACH_SECONDS = 5
POLL_SECONDS = 0.25
LOG_TAIL_BYTES = 2000

# Below the ports that the system hands out, one of which could be taken while a server loads.
_ports = random.SystemRandom().sample(range(20000, 30000), 10000)


class Source(Protocol):
    def server(self) -> AbstractAsyncContextManager[Server]:
        """A server that answers, for the length of the block. It can be asked for again."""


@dataclass
class Attached:
    url: str
    key: str = field(repr=False)
    timeout: float

    @asynccontextmanager
    async def server(self) -> AsyncIterator[Server]:
        server = Server(self.url, self.key)
        try:
            await _wait_for(server, "/model_info", ATTACH_SECONDS)
            await server.within(self.timeout, _take_over(server))
            server.farewells += [("/abort_request", {"abort_all": True}), ("/continue_generation", {})]
            yield server
        finally:
            await server.close()


@dataclass
class Launched:
    command: Sequence[str]
    environment: Mapping[str, str]
    key: str = field(repr=False)
    start_seconds: float

    @asynccontextmanager
    async def server(self) -> AsyncIterator[Server]:
        key, port = self.key, _free_port()
        keeper = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(os.getpid())]
        with tempfile.TemporaryDirectory(prefix="relax-sglang-") as folder, Path(folder, "log").open("a+b") as log:
            # The key goes by the environment, since every user of a machine can read a command line.
            private = {KEY_VARIABLE: key, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}
            process = subprocess.Popen(
                [*keeper, *self.command, "--host", LOOPBACK, "--port", str(port)],
                env={**os.environ, **self.environment, **LOOPBACK_ONLY, **private},
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
            server = Server(f"http://{LOOPBACK}:{port}", key)
            try:
                await _wait_for(server, "/ready", self.start_seconds, lambda: process.poll() is not None)
                yield server
            except ServerError as error:
                tail = os.pread(log.fileno(), LOG_TAIL_BYTES, max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
                text = tail.decode(errors="replace").replace(key, "***").strip()
                raise ServerError(f"{error} Its log ends:\n{text}") from None
            finally:
                server.farewells.clear()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                await server.close()


async def _take_over(server: Server) -> None:
    """A run that was killed may have left it busy, paused, or in the middle of an update."""
    await server.post("/abort_request", abort_all=True)
    with suppress(Refusal):
        await server.post("/end_weight_update")
    await server.post("/continue_generation")


async def _wait_for(server: Server, route: str, seconds: float, ended: Callable[[], bool] = lambda: False) -> None:
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while not ended():
        try:
            await server.get(route, ATTACH_SECONDS)
            return
        except ServerError:
            if clock() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)
    raise ServerError("The server ended as it started.")


def _free_port() -> int:
    for _ in range(len(_ports)):
        _ports.append(port := _ports.pop(0))
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise ServerError("No port is free.")
