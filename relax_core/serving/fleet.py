"""A pool as a run uses it: from any thread, and from every rank."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from relax_core.job import Job
from relax_core.serving.background import Background
from relax_core.serving.pool import Crew, Pool, Steward
from relax_core.serving.roster import Mirror, Roster
from relax_core.serving.router import Router
from relax_core.serving.sources import Source

ROSTER_SECONDS = 0.5


class Fleet:
    """Every rank makes the same calls, apart from those of `census` and of its `router`."""

    def __init__(self, job: Job, steward: Steward, key: str) -> None:
        """`key` is the servers' bearer key."""
        self._ranks, self.background = job.ranks, Background(job.engine_key)
        self._roster, self._closing = Roster(), asyncio.Event()
        self._name = self._ranks.on_first(lambda: f"roster-{secrets.token_hex(8)}")
        self.pool = Pool(job.engine_key, steward, job.config.run.timeout) if self._ranks.is_first else None
        self._mirror = Mirror(steward.probe, key, self._ranks.rank)
        self.router: Router = self.pool or self._mirror

    def start(self, sources: Sequence[Source]) -> None:
        self.lead(lambda pool: pool.start(sources))
        if self._ranks.size > 1:
            # A connection of its own, on which no call of the trainer's can be waiting.
            store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            self.background.spawn(self._share_roster(store))

    def lead(self, work: Callable[[Pool], Any]) -> None:
        """Run a coroutine function on the first rank. After it, every rank knows the servers as they are then."""

        def on_first() -> Roster:
            assert self.pool
            self.background.wait(work(self.pool))
            return self.background.call(self._current)

        roster = self._ranks.on_first(on_first)
        if not self.pool:
            self.background.wait(self._mirror.follow(roster))

    @contextmanager
    def claimed(self) -> Iterator[Crew | None]:
        """On the first rank, all servers. Within the block none joins or is removed."""
        pool, crew = self.pool, None
        try:
            self._ranks.gather([])  # No rank is still sending requests.
            with self._ranks.failing_together():
                crew = self.background.wait(pool.claim()) if pool else None
            with self._ranks.failing_together():
                yield crew
        finally:
            if pool:
                self.background.call(pool.unclaim)
        self.lead(lambda pool: asyncio.sleep(0))

    def census(self) -> tuple[int, int]:
        return len(self.router.servers), len(self.pool.members) if self.pool else self._mirror.roster.places

    def close(self) -> None:
        """The first rank stops the servers."""
        self.background.call(self._closing.set)
        self.background.wait((self.pool or self._mirror).close())
        self.background.close()

    def _current(self) -> Roster:
        assert self.pool
        self._roster = self._roster.after(self.pool)
        return self._roster

    async def _share_roster(self, store: dist.Store) -> None:
        """Other ranks read only a counter until it moves."""
        edition, counter = 0, f"{self._name}/edition"
        with suppress(dist.DistError):  # The store goes when the run does.
            while not self._closing.is_set():
                if not self.pool:
                    if (newest := await asyncio.to_thread(store.add, counter, 0)) > self._mirror.roster.edition:
                        self._roster = Roster.decoded(await asyncio.to_thread(store.get, self._name))
                    await self._mirror.follow(self._roster)
                elif (newest := self._current().edition) > edition:
                    await asyncio.to_thread(store.set, self._name, self._roster.encoded())
                    edition = await asyncio.to_thread(partial(store.add, counter, newest - edition))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), ROSTER_SECONDS)
