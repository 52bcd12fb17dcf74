"""A run's servers on the cluster. The first rank owns them and their GPUs, so Ray ends them when it ends."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from relax_core.interfaces.launcher import Running
from relax_core.placement import NoRoom, Seat, Slot, counted, gpus_each, place_servers
from relax_core.rank_processes import sockets_on
from relax_core.serving.process import Program
from relax_core.serving.server import ServerError
from relax_ray import cluster
from relax_ray.hosts import ACTOR_SECONDS, ServerHost, Surroundings


class Servers:
    """A planned server keeps its GPUs when it fails. One from scaling out holds them only while it runs."""

    def __init__(self, trainers: Sequence[Seat], wait: float) -> None:
        self.address = cluster.connect()
        self._trainers, self._wait = trainers, wait
        self._seats: dict[Slot, Seat] = {}
        self._groups: dict[Slot, PlacementGroup] = {}
        self._placing = threading.Lock()

    def reserve(self, slots: Sequence[Slot]) -> dict[Slot, Seat]:
        """All at once, so that a small server that starts early does not take the node of a large one."""
        with self._placing:
            new = [slot for slot in slots if slot not in self._seats]
            self._seats |= place_servers({}, self._trainers, self._seats, filter(self._is_colocated, new))

            def reserve(free: dict[str, list[str]]) -> None:
                seats = place_servers(free, [], {}, apart)
                self._groups |= zip(seats, cluster.reserve([[seat] for seat in seats.values()]), strict=True)
                self._seats |= seats

            if apart := [slot for slot in new if slot not in self._seats]:
                cluster.when_there_is_room(self._wait, reserve)
            return {slot: self._seats[slot] for slot in slots}

    @asynccontextmanager
    async def running(self, slot: Slot, program: Program) -> AsyncIterator[Running]:
        demand, index = slot
        try:
            options, gpus = await self._place(slot)
            async with self._hosted(options, program, gpus) as server:
                yield server
        finally:
            if index >= demand.servers:
                self._release(slot)
                with self._placing:
                    self._seats.pop(slot, None)

    def _is_colocated(self, slot: Slot) -> bool:
        return slot[0].colocated and bool(self._trainers)

    async def _place(self, slot: Slot) -> tuple[dict[str, Any], tuple[str, ...] | None]:
        """The options of the server's actor, and the ranks' GPUs if it runs on those."""
        if not self._is_colocated(slot):
            strategy = PlacementGroupSchedulingStrategy(await self._group(slot), 0)
            return {"num_gpus": gpus_each(slot[0]), "scheduling_strategy": strategy}, None
        try:
            seat = self.reserve([slot])[slot]
        except NoRoom as error:
            raise ServerError(str(error)) from None
        if not (node := cluster.nodes().get(seat.node)):
            raise ServerError(f"{seat.node} has left the cluster.")
        return {"label_selector": node.selector}, seat.gpus

    async def _group(self, slot: Slot) -> PlacementGroup:
        if slot in self._groups and placement_group_table(self._groups[slot])["state"] == "CREATED":
            return self._groups[slot]
        self._release(slot)  # Its node is lost.
        with suppress(NoRoom, KeyError):
            seat = place_servers(cluster.free_gpus(), [], {}, [slot])[slot]
            if await self._granted(slot, cluster.request([seat], cluster.nodes()), cluster.GRANT_SECONDS):
                return self._groups[slot]
        # A request for any node is one that Ray's autoscaler can meet.
        demand, size = slot[0], gpus_each(slot[0])
        if await self._granted(slot, placement_group([{"GPU": size}]), self._wait):
            return self._groups[slot]
        raise ServerError(f"{demand.key}: no node had {counted(size, 'free GPU')} within {self._wait:g} seconds.")

    async def _granted(self, slot: Slot, group: PlacementGroup, seconds: float) -> bool:
        self._groups[slot] = group
        with suppress(TimeoutError):
            return bool(await asyncio.wait_for(group.ready(), seconds))
        self._release(slot)
        return False

    def _release(self, slot: Slot) -> None:
        if group := self._groups.pop(slot, None):
            remove_placement_group(group)

    @asynccontextmanager
    async def _hosted(
        self, options: dict[str, Any], program: Program, gpus: Sequence[str] | None
    ) -> AsyncIterator[Running]:
        host = ServerHost.options(**options).remote()  # type: ignore[attr-defined]
        try:
            yield _Hosted(await _answer(host.start.remote(program, gpus, self._surroundings())), host)
        finally:
            try:
                with suppress(ServerError):
                    await _answer(host.kill.remote(), cluster.GRANT_SECONDS)
            finally:
                ray.kill(host)

    def _surroundings(self) -> Surroundings:
        """The interfaces of this node may have other names on the server's."""
        own = sockets_on(self.address)
        inherited = {name: value for name, value in os.environ.items() if own.get(name) != value}
        # Ray sets it to 1 in every actor.
        threads = {name: value for name, value in inherited.items() if name == "OMP_NUM_THREADS"}
        return Surroundings(os.getcwd(), inherited, threads)


@dataclass
class _Hosted:
    url: str
    host: Any

    async def has_ended(self) -> bool:
        try:
            return await _answer(self.host.has_ended.remote())
        except ServerError:
            return True

    async def log_tail(self) -> str:
        try:
            return await _answer(self.host.log_tail.remote())
        except ServerError as error:
            return str(error)


async def _answer(call: Any, seconds: float = ACTOR_SECONDS) -> Any:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError:
        raise ServerError(f"The server's node did not answer within {seconds:g} seconds.") from None
    except RayError as error:
        raise ServerError(f"The server's node failed. {error}") from None
