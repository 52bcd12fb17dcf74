"""Actors that hold GPUs and run ordinary processes on them. Nothing that a run computes passes through them."""

import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray

from relax_core.rank_processes import RankProcesses, sockets_on
from relax_core.serving.process import Process, Program

# For an actor to start or to answer. One on a node that has just died does neither.
ACTOR_SECONDS = 120


@dataclass(frozen=True)
class Surroundings:
    """They hold secrets, so they go with a call: Ray's head keeps the arguments of an actor's constructor."""

    folder: str
    inherited: Mapping[str, str]  # variables that give way to those of the node
    imposed: Mapping[str, str]

    def enter(self) -> None:
        os.chdir(self.folder)
        os.environ.update({**sockets_on(ray.util.get_node_ip_address()), **self.inherited, **os.environ})
        os.environ.update(self.imposed)


class Host:
    def __init__(self) -> None:
        # Ray's processes block it, and so would their children.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def gpus(self) -> tuple[str, ...]:
        return tuple(map(str, ray.get_gpu_ids()))


@ray.remote(num_cpus=0)
class RankHost(Host):
    """The ranks of one node."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs = [tempfile.TemporaryFile("ab+") for _ in range(2)]  # noqa: SIM115
        self._sent = [0, 0]

    def sees(self, path: str) -> bool:
        return os.path.exists(path)

    def start(self, arguments: Sequence[str], ranks: range, surroundings: Surroundings) -> None:
        surroundings.enter()
        self._ranks = RankProcesses(arguments, ranks, os.environ, *self._outputs)

    def report(self) -> tuple[dict[int, int | None], list[bytes]]:
        """The exit codes, and what was added to stdout and stderr since the last report."""
        codes, news = self._ranks.codes(), []
        for stream, output in enumerate(self._outputs):
            file, start = output.fileno(), self._sent[stream]
            news.append(os.pread(file, os.fstat(file).st_size - start, start))
            self._sent[stream] += len(news[-1])
        return codes, news

    def send(self, number: int) -> None:
        self._ranks.send(number)


# Ray would kill an ending actor's children, and so the keeper, whose job it is to end the server's whole group.
@ray.remote(num_cpus=0, runtime_env={"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}})
class ServerHost(Host):
    def start(self, program: Program, gpus: Sequence[str] | None, surroundings: Surroundings) -> str:
        """On `gpus`, or else on those that the actor holds. Return the server's URL."""
        surroundings.enter()
        self._process = Process(program, ray.util.get_node_ip_address(), gpus or self.gpus())
        return self._process.url

    def has_ended(self) -> bool:
        return self._process.has_ended()

    def log_tail(self) -> str:
        return self._process.log_tail()

    def kill(self) -> None:
        self._process.kill()
