"""A run's ranks on the cluster, as `relax train` sees them."""

import fcntl
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from relax_core import RunError, UserError
from relax_core.config import Config
from relax_core.placement import Seat, place_ranks
from relax_core.storage.runs import working_folder
from relax_ray import cluster
from relax_ray.briefing import Briefing
from relax_ray.hosts import ACTOR_SECONDS, RankHost, Surroundings


@dataclass
class _Share:
    """The ranks of one node."""

    seat: Seat
    node: cluster.Node
    ranks: range
    host: Any
    is_lost: bool = False

    def answer(self, call: Any) -> Any:
        """None once the actor is lost: with its node, or to Ray's watch over the node's memory."""
        try:
            return None if self.is_lost else ray.get(call)
        except (RayActorError, OutOfMemoryError) as error:
            why = ", which ran out of memory" if isinstance(error, OutOfMemoryError) else ""
            _print([b"", f"Lost the ranks on {self.seat.node}{why}.\n".encode()])
            self.is_lost = True
            return None


class Trainers:
    """They keep their GPUs over restarts, until a node is lost."""

    def __init__(self, config: Config, arguments: Sequence[str], wait: float) -> None:
        self._config, self._arguments, self._wait = config, arguments, wait
        self._group: PlacementGroup | None = None
        self._shares: list[_Share] = []

    def start(self, environment: dict[str, str]) -> "Trainers":
        has_lost_some = any(share.is_lost for share in self._shares)
        try:
            if has_lost_some or not self._shares:
                self._move_in()
            if has_lost_some:
                self._outwait_lock()
            for share, call in [(share, self._start(share, environment)) for share in self._shares]:
                share.answer(call)
        except RayError as error:
            raise RunError(f"A node could not start its ranks. Each needs the same Relax installed. {error}") from None
        return self

    def codes(self) -> dict[int, int | None]:
        """This also prints what the ranks have printed."""
        codes: dict[int, int | None] = {}
        for share, report in [(share, share.host.report.remote()) for share in self._shares]:
            own, news = share.answer(report) or (dict.fromkeys(share.ranks, -signal.SIGKILL), [b"", b""])
            codes |= own
            _print(news)
        return codes

    def send(self, number: int) -> None:
        for share in self._shares:
            share.host.send.remote(number)

    def _start(self, share: _Share, environment: dict[str, str]) -> Any:
        own = Briefing(share.node.address, [each.seat for each in self._shares]).as_environment()
        own["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        own["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(share.node.cpus_per_gpu))
        own["CUDA_VISIBLE_DEVICES"] = ",".join(share.seat.gpus)
        surroundings = Surroundings(os.getcwd(), dict(os.environ), environment | own)
        return share.host.start.remote(self._arguments, share.ranks, surroundings)

    def _move_in(self) -> None:
        if self._group:
            remove_placement_group(self._group)

        def reserve(free: dict[str, list[str]]) -> tuple[list[Seat], dict[str, cluster.Node], PlacementGroup]:
            seats = place_ranks(free, self._config.run.ranks or 1)
            return seats, cluster.nodes(), cluster.reserve([seats])[0]

        seats, nodes, self._group = cluster.when_there_is_room(self._wait, reserve)
        hosts = [
            RankHost.options(  # type: ignore[attr-defined]
                num_gpus=len(seat.gpus), scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle)
            ).remote()
            for bundle, seat in enumerate(seats)
        ]
        held = ray.get([host.gpus.remote() for host in hosts], timeout=ACTOR_SECONDS)
        self._shares, first = [], 0
        for seat, host, gpus in zip(seats, hosts, held, strict=True):
            self._shares.append(_Share(Seat(seat.node, gpus), nodes[seat.node], range(first, first + len(gpus)), host))
            first += len(gpus)
        self._require_shared_disk()

    def _outwait_lock(self) -> None:
        """A shared disk keeps a dead node's lock for minutes. The new ranks would take it for another run's."""
        from relax_core.run_folder import LOCK

        deadline, announced = time.monotonic() + self._config.run.timeout, False
        with suppress(OSError), (working_folder(self._config.run.dir) / LOCK).open("r+") as lock:
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not announced:
                    _print([b"", b"Waiting for the lost ranks' lock on run.dir to lapse.\n"])
                    announced = True
                time.sleep(cluster.POLL_SECONDS)

    def _require_shared_disk(self) -> None:
        """Else each node would save its shards to a disk of its own, and no checkpoint would be whole."""
        self._require_seen(os.getcwd(), f"The working folder {os.getcwd()}")
        run = working_folder(self._config.run.dir).absolute()
        nearest = next(folder for folder in (run, *run.parents) if folder.is_dir())
        try:
            with tempfile.NamedTemporaryFile(prefix=".relax-", dir=nearest) as probe:
                self._require_seen(str(nearest / Path(probe.name).name), f"run.dir: {run}")
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {run}: {error.strerror}.") from None

    def _require_seen(self, path: str, subject: str) -> None:
        seen = ray.get([share.host.sees.remote(path) for share in self._shares])
        if blind := [share.seat.node for share, sees in zip(self._shares, seen, strict=True) if not sees]:
            raise UserError(f"{subject} must be on a disk that all nodes share, and {blind[0]} does not see it.")


def _print(news: Sequence[bytes]) -> None:
    for stream, text in zip((sys.stdout, sys.stderr), news, strict=True):
        try:
            stream.buffer.write(text)
            stream.flush()
        except BrokenPipeError:  # Ctrl-C also ends a `tee`, and the ranks must still get to save.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            signal.raise_signal(signal.SIGTERM)
