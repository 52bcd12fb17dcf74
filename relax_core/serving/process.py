"""A server's process on this machine."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from relax_core.errors import RunError
from relax_core.rank_processes import RANK_VARIABLES

LOOPBACK = "127.0.0.1"
LOG_TAIL_BYTES = 2000

# Below the ports that the system hands out, one of which could be taken while a server loads.
_ports = random.SystemRandom().sample(range(20000, 30000), 10000)


class Program(ABC):
    """How to start a server. A launcher may pickle it for the machine that the server runs on."""

    @abstractmethod
    def invocation(self, host: str, port: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        """The command, and additions to its environment. `folder` is private, and lasts as long as the server."""


class Process:
    """It ends, with all that it started, when it is killed or when the process that made it ends."""

    def __init__(self, program: Program, host: str = LOOPBACK, gpus: Sequence[str] | None = None) -> None:
        """`gpus` are entries for CUDA_VISIBLE_DEVICES. With None it sees the GPUs that this process does."""
        port = free_port(host)
        self.url = f"http://{host}:{port}"
        self._folder = tempfile.TemporaryDirectory(prefix="relax-server-")
        self._log = Path(self._folder.name, "log").open("a+b")  # noqa: SIM115
        command, environment = program.invocation(host, port, Path(self._folder.name))
        visible = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        inherited = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
        keeper = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(os.getpid()), self._folder.name]
        self._keeper = subprocess.Popen(
            [*keeper, *command],
            env={**inherited, **visible, **environment},
            stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True,
        )  # fmt: skip

    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def log_tail(self) -> str:
        start = max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES)
        return os.pread(self._log.fileno(), LOG_TAIL_BYTES, start).decode(errors="replace").strip()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.wait()
        self._log.close()
        self._folder.cleanup()


def free_port(host: str) -> int:
    for _ in range(len(_ports)):
        _ports.append(port := _ports.pop(0))
        with suppress(OSError), socket.create_server((host, port)):
            return port
    raise RunError(f"No port is free on {host}.")
