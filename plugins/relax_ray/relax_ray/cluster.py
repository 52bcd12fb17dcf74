"""Joins a running Ray cluster, and reserves its GPUs. Relax never starts one."""

import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import AddressValueError, IPv4Address
from typing import Any

import ray
from ray._private.services import get_ray_address_from_environment
from ray._private.state import available_resources_per_node
from ray.exceptions import AuthenticationError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from relax_core import UserError
from relax_core.placement import NoRoom, Seat

# A node with any other address listens on every interface.
LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.5
# Ray grants free GPUs in far less. After that, another job has taken them.
GRANT_SECONDS = 10


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus_per_gpu: int

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": self.id}


def connect() -> str:
    """Return this node's address."""
    if not ray.is_initialized():
        _join()
    check_addresses({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})
    return ray.util.get_node_ip_address()


def check_addresses(addresses: set[str]) -> None:
    for address in addresses:
        try:
            IPv4Address(address)
        except AddressValueError:
            raise UserError(f"The Ray node {address} needs an IPv4 address as its --node-ip-address.") from None
    # Ray connects only a client and a cluster of the same mode, so ours tells that of the cluster.
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token" and addresses - {LOOPBACK}:
        raise UserError(
            "This Ray cluster has no authentication, so whoever reaches it can run code on it and read the run's keys. "
            "Start it, and Relax, with RAY_AUTH_MODE=token."
        )


def nodes() -> dict[str, Node]:
    """The live nodes with GPUs, by the names that plans use."""
    found = {}
    for node in ray.nodes():
        resources, address = node["Resources"], node["NodeManagerAddress"]
        if node["Alive"] and resources.get("GPU"):
            share = max(1, int(resources.get("CPU", 0) // resources["GPU"]))
            found[f"{address} ({node['NodeID'][:8]})"] = Node(node["NodeID"], address, share)
    return dict(sorted(found.items()))


def free_gpus() -> dict[str, list[str]]:
    """The names only count them: which GPUs of a node a reservation holds is known once an actor is in it."""
    free = available_resources_per_node()
    counts = {name: int(free.get(node.id, {}).get("GPU", 0)) for name, node in nodes().items()}
    return {name: [f"free-{number}" for number in range(count)] for name, count in counts.items()}


def when_there_is_room[T](seconds: float, attempt: Callable[[dict[str, list[str]]], T]) -> T:
    deadline, announced = time.monotonic() + seconds, False
    while True:
        try:
            return attempt(free := free_gpus())
        except NoRoom as error:
            if time.monotonic() >= deadline:
                raise error.among(free) from None
            if not announced:
                print(f"Waiting up to {seconds:g} seconds for GPUs. {error.among(free)}", file=sys.stderr, flush=True)
                announced = True
        time.sleep(POLL_SECONDS)


def request(seats: Sequence[Seat], live: dict[str, Node]) -> PlacementGroup:
    """A bundle for each seat, on its node. Ray frees them when this process ends, however it does."""
    bundles: list[Any] = [{"GPU": len(seat.gpus)} for seat in seats]
    return placement_group(bundles, bundle_label_selector=[live[seat.node].selector for seat in seats])


def reserve(groups: Sequence[Sequence[Seat]]) -> list[PlacementGroup]:
    """All of them, or none."""
    live = nodes()
    if all(seat.node in live for seats in groups for seat in seats):
        requested = [request(seats, live) for seats in groups]
        _, pending = ray.wait([group.ready() for group in requested], num_returns=len(groups), timeout=GRANT_SECONDS)
        if not pending:
            return requested
        for group in requested:
            remove_placement_group(group)
    raise NoRoom("The GPUs that the run chose were taken or lost before it got them.")


def _join() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        _require_head(get_ray_address_from_environment("auto", None))
        ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError as error:
        raise UserError(f"The Ray cluster does not let Relax in. {error}") from None
    except (OSError, ValueError) as error:
        raise UserError(
            "launcher.name=ray needs a running Ray cluster that this machine is a node of. To plan without one, give "
            f"`relax check` launcher.nodes and launcher.gpus_per_node. Ray says: {error}"
        ) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits with 15, which would count as a failure.


def _require_head(address: str) -> None:
    # With "local" Ray would start a cluster, and a ray:// client has no node from which to reach the ranks.
    if not (parts := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)) or int(parts[2]) > 65535:
        raise UserError(f"RAY_ADDRESS must be the HOST:PORT of a running cluster's head, not {address}.")
    try:  # Ray itself would go on trying for many minutes.
        socket.create_connection((parts[1], int(parts[2])), GRANT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(f"No Ray head answers at {address}. Start it, or set RAY_ADDRESS. {error}") from None
