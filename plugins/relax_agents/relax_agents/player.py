"""Runs episodes side by side on one event loop, and carries their requests to the engine."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from relax_agents.episodes import play
from relax_agents.gateway.server import Gateway
from relax_agents.session import Refusal, Rules, Session
from relax_core import RunError
from relax_core.interfaces.agent import Episode, Order, Player
from relax_core.interfaces.engine import Completion, Engine, Request
from relax_core.serving.background import Background

if TYPE_CHECKING:
    from relax_agents.agent import Conversations


class Episodes(Player):
    """A deterministic job goes in rounds: the engine gets nothing until every running episode has asked or ended."""

    def __init__(self, agent: "Conversations", rules: Rules, engine: Engine) -> None:
        self._agent, self._rules, self._engine = agent, rules, engine
        self._in_rounds = rules.job.deterministic
        self._tickets = count()
        self._queued: deque[tuple[Order, Future[Episode]]] = deque()
        self._running: dict[Session, asyncio.Task[Episode]] = {}  # in the order of their orders
        self._asked: dict[Session, list[tuple[Request, asyncio.Future[Completion]]]] = {}
        self._sampling: dict[asyncio.Future[Completion], Session] = {}
        self._ended: list[tuple[int, Callable[[], None]]] = []
        self._sessions: dict[str, Session] = {}  # by key
        self._is_due = False
        self._background = Background("agents")
        self._gateway = Gateway(agent.gateway, self._sessions)
        try:
            needed = any(environment.uses_gateway for environment in agent.built.values())
            self._base_url = self._background.wait(self._gateway.start(rules.job.ranks.rank)) if needed else ""
        except BaseException:
            self.close()
            raise

    def play(self, orders: Sequence[Order]) -> list[Future[Episode]]:
        futures: list[Future[Episode]] = [Future() for _ in orders]

        def queue() -> None:
            self._queued += zip(orders, futures, strict=True)
            self._admit()

        self._background.call(queue)
        return futures

    def close(self) -> None:
        self._background.wait(self._close())
        self._background.close()

    async def _close(self) -> None:
        self._in_rounds = False
        while self._queued:
            self._queued.popleft()[1].set_exception(RunError("The agent was closed."))
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        self._advance()
        await self._gateway.close()
        for environment in self._agent.built.values():
            await environment.close()
        await asyncio.get_running_loop().shutdown_default_executor()

    def _admit(self) -> None:
        while self._queued and len(self._running) < self._agent.concurrency:
            order, future = self._queued.popleft()
            session = Session(order, self._rules, self._sample)
            session.base_url = self._base_url
            task = asyncio.create_task(play(session, self._agent.environment_of(order.row), self._agent.limit_reward))
            task.add_done_callback(partial(self._end, session, next(self._tickets), future))
            self._running[session], self._sessions[session.key] = task, session

    def _end(self, session: Session, ticket: int, future: Future[Episode], task: asyncio.Task[Episode]) -> None:
        del self._running[session], self._sessions[session.key]
        waiters = [waiter for _, waiter in self._asked.pop(session, ())]
        for waiter in waiters + [waiter for waiter, owner in self._sampling.items() if owner is session]:
            if not waiter.done():
                waiter.set_exception(_ended())
        error = RunError("The agent was closed.") if task.cancelled() else task.exception()
        finish = partial(future.set_exception, error) if error else partial(future.set_result, task.result())
        self._ended.append((ticket, finish))
        self._admit()
        self._advance_soon()

    async def _sample(self, session: Session, request: Request) -> Completion:
        if session not in self._running:
            raise _ended()
        waiter = asyncio.get_running_loop().create_future()
        self._asked.setdefault(session, []).append((request, waiter))
        self._advance_soon()
        return await waiter

    def _advance_soon(self) -> None:
        """Requests that arrive together are submitted together, so that the engine shares their prompts."""
        if not self._is_due:
            self._is_due = True
            self._background.loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._is_due = False
        if self._in_rounds and (self._sampling or len(self._asked) < len(self._running)):
            return
        ended, self._ended = sorted(self._ended, key=lambda pair: pair[0]), []
        for _, finish in ended:
            finish()
        sessions = self._running if self._in_rounds else self._asked
        asked = [(s, *each) for s in sessions for each in sorted(self._asked[s], key=lambda each: each[0].seed)]
        self._asked = {}
        self._sampling |= {waiter: session for session, _, waiter in asked}
        try:
            futures = self._engine.submit([request for _, request, _ in asked]) if asked else []
        except Exception as error:
            failed: Future[Completion] = Future()
            failed.set_exception(error)
            futures = [failed] * len(asked)
        for (_, _, waiter), future in zip(asked, futures, strict=True):
            future.add_done_callback(partial(self._deliver_soon, waiter))

    def _deliver_soon(self, waiter: asyncio.Future[Completion], future: Future[Completion]) -> None:
        with suppress(RuntimeError):  # The engine closes after the loop.
            self._background.loop.call_soon_threadsafe(self._deliver, waiter, future)

    def _deliver(self, waiter: asyncio.Future[Completion], future: Future[Completion]) -> None:
        session = self._sampling.pop(waiter)
        if error := future.exception():
            session.fault = error
            waiter.cancel()
            if task := self._running.get(session):
                task.cancel()
        elif not waiter.done():
            waiter.set_result(future.result())
        self._advance_soon()


def _ended() -> Refusal:
    return Refusal("The rollout has ended.", "invalid_api_key", 401)
