"""The ranks of a run that are on this machine, as children of this process."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

from relax_core.orphans import LAUNCHER_PID

# They make a process a rank. A server that inherited them would look for its own peers at the ranks' store.
RANK_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RUN_ID", LAUNCHER_PID,
)  # fmt: skip


class RankProcesses:
    """They end when the thread that made them does."""

    def __init__(
        self,
        arguments: Sequence[str],
        ranks: range,
        environment: Mapping[str, str],
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
    ) -> None:
        common = {**environment, "LOCAL_WORLD_SIZE": str(len(ranks)), LAUNCHER_PID: str(os.getpid())}
        self._processes = {
            rank: subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "relax_core", *arguments],
                env=common | {"RANK": str(rank), "LOCAL_RANK": str(local)},
                stdout=stdout, stderr=stderr, start_new_session=True,
            )
            for local, rank in enumerate(ranks)
        }  # fmt: skip

    def codes(self) -> dict[int, int | None]:
        return {rank: process.poll() for rank, process in self._processes.items()}

    def send(self, number: int) -> None:
        """SIGKILL also goes to what the ranks started."""
        for process in self._processes.values():
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    (os.killpg if number == signal.SIGKILL else os.kill)(process.pid, number)


def sockets_on(address: str) -> dict[str, str]:
    """The variables that make gloo and NCCL use the network interface with this address, if one has it."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}  # Else it is a prefix.
    return {}
