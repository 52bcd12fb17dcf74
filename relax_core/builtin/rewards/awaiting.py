"""Runs the async calls for a group of replies at the same time."""

import asyncio
from collections.abc import Awaitable, Iterable
from functools import cache
from typing import Any

from relax_core.interfaces.reward import Limits

# Calls give up before their worker is killed, so that a slow one does not take the rest of its group along.
SHARE_OF_TIME_LIMIT = 0.9


def patience(limits: Limits) -> float:
    return SHARE_OF_TIME_LIMIT * limits.seconds


def await_all(calls: Iterable[Awaitable[Any]], limits: Limits) -> list[Any]:
    """Each call's result, or the exception that ended it."""

    async def bounded(call: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(patience(limits)) as deadline:
                return await call
        except TimeoutError as error:
            return TimeoutError(f"no answer within reward.timeout={limits.seconds:g}") if deadline.expired() else error

    async def together() -> list[Any]:
        return await asyncio.gather(*map(bounded, calls), return_exceptions=True)

    return _runner().run(together())


@cache
def _runner() -> asyncio.Runner:
    # One loop for the life of the process: clients and locks that outlive a call are bound to it.
    return asyncio.Runner()
