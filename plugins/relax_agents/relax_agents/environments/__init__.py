"""Environments: the other side of a conversation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from relax_agents.forest import Turn
from relax_agents.framing import Framing
from relax_agents.gateway.addresses import GatewaySettings
from relax_agents.session import Session
from relax_core.data.rows import Row
from relax_core.job import Job


@dataclass(frozen=True)
class Setup:
    job: Job
    framing: Framing
    gateway: GatewaySettings


@dataclass(frozen=True)
class Context:
    """A conversation to train, which ends with the reply `end`."""

    name: str | None
    end: Turn
    reward: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    reward: float | None = None  # Default: the mean of the contexts'.
    details: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # as JSON
    contexts: list[Context] = field(default_factory=list)  # Default: every conversation.
    is_truncated: bool = False


class AgentFailed(Exception):
    pass


@dataclass
class Environment(ABC):
    # Whether it calls the model over HTTP, at `session.base_url` and with `session.key`.
    uses_gateway: ClassVar[bool] = False
    gives_reward: ClassVar[bool] = True

    def prepare(self, setup: Setup) -> None:  # noqa: B027
        """Before any weights load: raise UserError for what cannot work."""

    def check(self, row: Row) -> None:  # noqa: B027
        """Raise UserError if it cannot play this row."""

    @abstractmethod
    async def play(self, session: Session) -> Outcome:
        """Play one episode, without blocking the event loop. It is cancelled when its time is up.

        A UserError or RunError stops the run. Any other exception fails this episode alone.
        """

    async def close(self) -> None:  # noqa: B027
        """Release what its episodes shared."""
