"""How the first rank, which keeps a pool, tells the other ranks its servers. Each rank sends its own requests."""

import asyncio
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from relax_core.errors import RunError
from relax_core.serving.pool import Pool
from relax_core.serving.router import Router, Step
from relax_core.serving.server import Server, ServerError


@dataclass(frozen=True)
class Roster:
    edition: int = 0
    # By URL: role, settings, and whether it takes new requests. One that does not is finishing those it has.
    servers: dict[str, tuple[str, dict[str, Any], bool]] = field(default_factory=dict)
    places: int = 0
    error: str = ""

    def after(self, pool: Pool) -> "Roster":
        """Itself, unless the pool has changed."""
        active = set(pool.servers)
        servers = {
            server.url: (server.role, server.settings, server in active)
            for member in pool.members
            if (server := member.server) and member.state in ("ACTIVE", "DRAINING") and not server.lost.done()
        }
        now = (servers, len(pool.members), str(pool.error or ""))
        return self if now == (self.servers, self.places, self.error) else Roster(self.edition + 1, *now)

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decoded(cls, text: str | bytes) -> "Roster":
        return cls(**json.loads(text))


class Mirror(Router):
    def __init__(self, probe: Step, key: str, rank: int) -> None:
        super().__init__(probe, rank)
        self.roster, self._key = Roster(), key
        self._known: dict[str, Server] = {}

    async def follow(self, roster: Roster) -> None:
        """Also connects again to each server that failed this rank alone."""
        if roster.edition >= self.roster.edition:
            self.roster = roster
        listed = self.roster.servers
        gone = [
            self._known.pop(url) for url, known in list(self._known.items()) if known.lost.done() or url not in listed
        ]
        for server in gone:
            self.drop(server, ServerError(f"{server.url} left the pool."))
        for url, (role, settings, is_active) in listed.items():
            if url not in self._known:
                self._known[url] = Server(url, self._key)
            server = self._known[url]
            server.role, server.settings = role, settings
            if not is_active:
                self.retire(server)
            elif server not in self.servers:
                self.enlist(server)
        if self.roster.error:
            self.end(RunError(self.roster.error))
        await asyncio.gather(*(server.close() for server in gone))

    async def close(self) -> None:
        await self.follow(Roster(self.roster.edition + 1, error="The engine was closed."))
