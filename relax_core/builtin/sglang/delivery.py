"""One whole version of the weights, on its way to the servers."""

from abc import ABC, abstractmethod

from relax_core.builtin.sglang.server import Server


class Delivery(ABC):
    """It is kept until the next one, since a server that is rebuilt needs it while the trainer is busy."""

    @abstractmethod
    async def send(self, server: Server, label: str) -> None:
        """Make the server serve these weights under `label`, with an empty prefix cache, or raise ServerError."""

    @abstractmethod
    def discard(self) -> None:
        """Release what holds the weights."""
