"""Decides which GPUs a run's ranks and servers get. Every function here is pure.

A GPU is known by its node and its name there, since names repeat from node to node.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from relax_core.errors import UserError
from relax_core.interfaces.launcher import Demand

Nodes = Mapping[str, Sequence[str]]  # the names of each node's GPUs
Slot = tuple[Demand, int]  # a server: its pool, and its index there


class NoRoom(UserError):
    def among(self, nodes: Nodes) -> "NoRoom":
        sizes = sorted(Counter(map(len, nodes.values())).items(), reverse=True)
        listed = ", ".join(f"{counted(count, 'node')} with {counted(size, 'free GPU')}" for size, count in sizes)
        return NoRoom(f"{self} The cluster has {listed or 'no node with GPUs'}.")


@dataclass(frozen=True)
class Seat:
    node: str
    gpus: tuple[str, ...]

    @property
    def devices(self) -> set[tuple[str, str]]:
        return {(self.node, gpu) for gpu in self.gpus}


def slots_of(demands: Iterable[Demand]) -> list[Slot]:
    return [(demand, index) for demand in demands for index in range(demand.servers)]


def gpus_each(demand: Demand) -> int:
    return len(demand.devices) // demand.servers if demand.devices else demand.gpus_each or 1


def place_ranks(nodes: Nodes, ranks: int) -> list[Seat]:
    """A GPU for each rank in turn, on the fewest nodes. The last ranks take the smallest node that holds them."""
    if sum(map(len, nodes.values())) < ranks:
        raise NoRoom(f"run.ranks is {ranks}, and each needs a GPU.")
    left, seats = dict(nodes), []
    while ranks:
        node = _tightest(left, ranks) or max(left, key=lambda node: len(left[node]))
        seats.append(Seat(node, tuple(left.pop(node)[:ranks])))
        ranks -= len(seats[-1].gpus)
    return seats


def place_servers(
    nodes: Nodes, trainers: Sequence[Seat], placed: Mapping[Slot, Seat], wanted: Iterable[Slot]
) -> dict[Slot, Seat]:
    """Seats for the `wanted` servers, beside those that are `placed`. None crosses the border of a node.

    The largest go first, each to the node that it fills best. With sizes that are powers of two, that finds room
    whenever there is any.
    """
    seats, new = dict(placed), sorted(wanted, key=lambda slot: -gpus_each(slot[0]))
    taken = {device for seat in (*trainers, *placed.values()) for device in seat.devices}
    left = {node: [gpu for gpu in gpus if (node, gpu) not in taken] for node, gpus in nodes.items()}
    for slot in (slot for slot in new if slot not in seats):
        demand, index = slot
        if demand.colocated and trainers:
            seats[slot] = _among_trainers(trainers, seats, slot)
            continue
        size = gpus_each(demand)
        if (node := _tightest(left, size)) is None:
            most = max(map(len, left.values()), default=0)
            raise NoRoom(
                f"{demand.key}: server {index} needs {counted(size, 'GPU')} on one node, and after the ranks and the "
                f"other servers no node has more than {most} free."
            )
        seats[slot], left[node] = Seat(node, tuple(left[node][:size])), left[node][size:]
    return {slot: seats[slot] for slot in new}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _tightest(nodes: Nodes, size: int) -> str | None:
    return min((node for node in nodes if len(nodes[node]) >= size), key=lambda node: len(nodes[node]), default=None)


def _among_trainers(trainers: Sequence[Seat], seats: Mapping[Slot, Seat], slot: Slot) -> Seat:
    """Servers of one pool never share a GPU, and those of several pools as few as they can."""
    (demand, index), size = slot, gpus_each(slot[0])
    shares = [
        Seat(seat.node, seat.gpus[start : start + size])
        for seat in trainers
        for start in range(0, len(seat.gpus) - size + 1, size)
    ]
    own = {seat for (other, _), seat in seats.items() if other.key == demand.key}
    if not (vacant := [share for share in shares if share not in own]):
        raise NoRoom(
            f"{demand.key}: server {index} has no room among the ranks, whose GPUs hold "
            f"{counted(len(shares), 'colocated server')} of {counted(size, 'GPU')} on one node."
        )
    users = Counter(device for seat in seats.values() for device in seat.devices)
    return min(vacant, key=lambda share: sum(users[share.node, gpu] for gpu in share.gpus))
