"""Watches a run's ranks, wherever a launcher starts them: passes signals on, and starts all again when one fails."""

import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Protocol

from torch.distributed import DistError, TCPStore

from relax_core.config import Config
from relax_core.errors import RunError, Stopped
from relax_core.run_logs import METRICS
from relax_core.stopping import SIGNALS
from relax_core.storage.runs import working_folder

FRUITLESS_RESTARTS = 3
POLL_SECONDS = 0.2
# What the survivors of a failure have to write their shards in.
GRACE_SECONDS = 30
# A user's mistake, or a signal that the ranks obeyed.
FINAL_CODES = (2, *(128 + number for number in SIGNALS))

Codes = dict[int, int | None]


class Attempt(Protocol):
    """All ranks of a run, from one start."""

    def codes(self) -> Codes:
        """Each rank's exit code, or None while it runs."""

    def send(self, number: int) -> None:
        """Signal the ranks that still run."""


class Supervisor:
    """It takes over the process's signals."""

    def __init__(self, config: Config, host: str, start: Callable[[dict[str, str]], Attempt]) -> None:
        """The ranks find each other at `host`, an address of this machine. `start` gets the variables that say so."""
        self._config, self._host, self._start = config, host, start
        self._starting = True
        self._signal = 0
        self._unsent: deque[int] = deque()

    def run(self) -> int:
        """The run's exit code."""
        for number in SIGNALS:
            signal.signal(number, self._receive)
        best, restarts = self._furthest_step(), 0
        while codes := self._attempt():
            if final := [code for code in codes.values() if code in FINAL_CODES]:
                return final[0]
            if self._signal:
                raise Stopped(self._signal)
            if (step := self._furthest_step()) > best:
                best, restarts = step, 0
            failure = ", ".join(f"rank {rank} {_ending(code)}" for rank, code in sorted(codes.items()))
            if (restarts := restarts + 1) > FRUITLESS_RESTARTS:
                raise RunError(f"{FRUITLESS_RESTARTS} restarts got no further than step {best}: {failure}.")
            print(f"Starting the ranks again: {failure}.", file=sys.stderr, flush=True)
        return 0

    def _attempt(self) -> dict[int, int]:
        """The exit codes of the ranks that failed first."""
        self._starting = True
        # A new store each time, without the dead ranks' addresses. By itself it would listen on every interface.
        listener = socket.create_server((self._host, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        store = TCPStore(self._host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        meeting = {"MASTER_ADDR": self._host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        # Else a rank that waits in NCCL for one that hangs would not end at run.timeout.
        watchdog = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")}
        ranks = self._start({**meeting, **watchdog, "WORLD_SIZE": str(self._config.run.ranks or 1)})
        self._starting = False
        codes = self._watch(ranks, lambda codes: any(codes) or None not in codes)
        for number in (signal.SIGTERM, signal.SIGKILL):
            ranks.send(number)
            self._watch(ranks, lambda codes: None not in codes, GRACE_SECONDS)
        return {rank: code for rank, code in codes.items() if code}

    def _watch(
        self, ranks: Attempt, until: Callable[[Collection[int | None]], bool], seconds: float = float("inf")
    ) -> Codes:
        deadline = time.monotonic() + seconds
        while not until((codes := ranks.codes()).values()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            while self._unsent:
                ranks.send(self._unsent.popleft())
        return codes

    def _furthest_step(self) -> int:
        with suppress(OSError), (working_folder(self._config.run.dir) / METRICS).open("rb") as lines:
            return sum(1 for _ in lines)
        return 0

    def _receive(self, number: int, frame: object) -> None:
        if self._starting:  # There is nothing to save. Libraries' blocking calls let SystemExit through.
            sys.exit(128 + number)
        self._unsent.append(signal.SIGKILL if self._signal and number == signal.SIGINT else number)
        self._signal = number


def is_first_to_report(message: str) -> bool:
    """Asked by a rank. Most errors are met by all ranks, but some by one alone, which need not be the first."""
    with suppress(DistError):
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=5))
        return store.add(f"reported/{message!a}", 1) == 1
    return True


def _ending(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
