"""Gives each episode of a user's Python a thread, so that one which hangs holds up no other."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import closing
from contextvars import ContextVar
from typing import Any

from relax_agents.forest import Turn
from relax_agents.session import Ask, Session

_RUNNER: ContextVar[asyncio.Runner] = ContextVar("runner")

Asker = Callable[[Ask], Turn]


async def on_thread[T](session: Session, episode: Callable[[Asker], T]) -> T:
    """Nothing can kill a thread. One that is given up on ends at its next request, and never delays the exit."""
    loop, is_over = asyncio.get_running_loop(), False
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def ask(request: Ask) -> Turn:
        if is_over:
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(session.ask(request), loop).result()

    def run() -> None:
        try:
            with closing(asyncio.Runner()) as runner:
                _RUNNER.set(runner)
                value = episode(ask)
        except BaseException as error:
            result.set_exception(error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}"))
        else:
            result.set_result(value)

    threading.Thread(target=run, name="episode", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        is_over = True


def resolved(value: Any) -> Any:
    """The result of a call that may be async. An episode's calls share one event loop."""

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    return _RUNNER.get().run(wait(value)) if inspect.isawaitable(value) else value
