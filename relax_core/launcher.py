"""Starts a run's ranks on this machine with torch's elastic agent, and starts them again when one fails."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from relax_core.config import Config
from relax_core.errors import RunError, Stopped, UserError
from relax_core.orphans import LAUNCHER_PID
from relax_core.run_logs import METRICS
from relax_core.stopping import SIGNALS
from relax_core.storage.runs import working_folder

LOOPBACK = "127.0.0.1"
FRUITLESS_RESTARTS = 3
# A user's mistake, or a signal that the ranks obeyed.
FINAL_CODES = (2, *(128 + number for number in SIGNALS))


class LoopbackRendezvous(StaticTCPRendezvous):
    """torch's own listens on every interface."""

    def next_rendezvous(self) -> RendezvousInfo:
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, port))


class Launcher:
    """It takes over the process's signals and environment."""

    def __init__(self, config: Config, arguments: Sequence[str]) -> None:
        ranks = config.run.ranks or 1
        if 0 < torch.cuda.device_count() < ranks:
            raise UserError(f"run.ranks is {ranks}, but this machine has {torch.cuda.device_count()} GPUs.")
        self._spec = WorkerSpec(
            "rank", ranks, LoopbackRendezvous(LOOPBACK, 0, 0, 1, "relax", 60), max_restarts=0,
            entrypoint=sys.executable, args=("-u", "-P", "-m", "relax_core", *arguments),
        )  # fmt: skip
        self._config = config
        self._agent: LocalElasticAgent | None = None
        self._signal = 0

    def run(self) -> int:
        """The run's exit code."""
        self._take_over()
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
        """The exit codes of the ranks that failed. A new agent, so that each attempt has a new store."""
        self._agent = LocalElasticAgent(self._spec, DefaultLogsSpecs(os.devnull))
        try:
            return {rank: failure.exitcode for rank, failure in self._agent.run().failures.items()}
        except SignalException as error:
            raise Stopped(error.sigval) from error

    def _furthest_step(self) -> int:
        with suppress(OSError), (working_folder(self._config.run.dir) / METRICS).open("rb") as lines:
            return sum(1 for _ in lines)
        return 0

    def _take_over(self) -> None:
        interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count() or 1) // self._spec.local_world_size)))
        os.environ[LAUNCHER_PID] = str(os.getpid())
        # The agent would allow 30 seconds after these, which a step and a save may exceed.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        for number in SIGNALS:
            signal.signal(number, self._forward)
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("torch.distributed.elastic"):
                logging.getLogger(name).setLevel(logging.CRITICAL)

    def _forward(self, number: int, frame: object) -> None:
        at_once, self._signal = self._signal and number == signal.SIGINT, number
        ranks = [worker.id for worker in self._agent.get_worker_group().workers if worker.id] if self._agent else []
        if not ranks:
            raise Stopped(number)
        for pid in ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if at_once else number)


def is_first_to_report(message: str) -> bool:
    """Asked by a rank. Most errors are met by all ranks, but some by one alone, which need not be the first."""
    with suppress(DistError):
        store = TCPStore(LOOPBACK, int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=5))
        return store.add(f"reported/{message!a}", 1) == 1
    return True


def _ending(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
