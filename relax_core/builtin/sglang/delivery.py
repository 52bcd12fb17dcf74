"""What the weight-sync strategies for SGLang share."""

import base64
import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from relax_core.builtin.sglang.program import DELTA_LOADER
from relax_core.errors import UserError
from relax_core.serving.pool import Crew
from relax_core.serving.server import Server

Weights = Iterable[tuple[str, Tensor]]

# One step of an update, on servers that are idle. A server on which it fails leaves the pool.
Parcel = Callable[[Crew], Coroutine[Any, Any, object]]


class Delivery(ABC):
    """It keeps the current version, since a server that is rebuilt needs that while the trainer is busy."""

    # What each request says to be sampled from these weights.
    request_fields: dict[str, Any] = {}  # noqa: RUF012

    @abstractmethod
    def pack(self, weights: Weights) -> Iterable[Parcel]:
        """Every rank calls this, and the first one reads the parcels. Servers sample on until the first is read."""

    @abstractmethod
    def again(self) -> Iterable[Parcel]:
        """All of the current version, for a server that joins. They are read on another thread."""

    def close(self) -> None:  # noqa: B027
        """Release what holds the weights."""


class Checkpoint(Delivery):
    def __init__(self, path: str) -> None:
        self.path = path

    def pack(self, weights: Weights) -> Iterable[Parcel]:
        raise TypeError("This checkpoint is not the run's to change.")

    def again(self) -> Iterable[Parcel]:
        return [posting("/update_weights_from_disk", model_path=self.path, flush_cache=False)]


def posting(route: str, **body: Any) -> Parcel:
    return lambda crew: crew.each(lambda server: server.post(route, **body))


def in_session(parcels: Iterable[Parcel]) -> Iterator[Parcel]:
    remaining = iter(parcels)
    first = next(remaining)
    yield posting("/begin_weight_update")
    yield first
    yield from remaining
    yield posting("/end_weight_update")


def pickled(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def for_loader(loader: str, about: dict[str, Any], data: Tensor) -> Parcel:
    """A call of one of the loaders that Relax adds to a server. Only its first rank is sent `data`."""
    description, bodies = json.dumps(about), dict[int, bytes]()
    first, other = pickled([(description, data)]), pickled([(description, data.new_zeros(1))])

    async def send(server: Server) -> None:
        if loader not in (server.settings["custom_weight_loader"] or ()):
            raise UserError(f"weight_sync: {server.url} was not started with --custom-weight-loader {loader}.")
        if loader == DELTA_LOADER and server.settings["quantization"]:
            raise UserError(f"weight_sync.name=delta cannot update {server.url}, whose weights are quantised.")
        if (ranks := ranks_of(server)) not in bodies:
            payloads = [first] + [other] * (ranks - 1)
            body = {"serialized_named_tensors": payloads, "load_format": loader, "flush_cache": False}
            bodies[ranks] = json.dumps(body).encode()
        await server.post_bytes("/update_weights_from_tensor", bodies[ranks])

    return partial(Crew.each, step=send)


def ranks_of(server: Server) -> int:
    if server.settings["dp_size"] * server.settings["pp_size"] > 1:
        raise UserError(f"{server.url} is data- or pipeline-parallel, so it needs weight_sync.name=files.")
    return int(server.settings["tp_size"])
