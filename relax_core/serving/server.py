"""The HTTP client of one server, from its start until it is lost."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import aiohttp

from relax_core.errors import describe

# SGLang closes a connection that has been idle for 5 seconds.
KEEP_ALIVE_SECONDS = 2
FAREWELL_SECONDS = 5


class ServerError(Exception):
    """The server failed. Another may do better."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # of its HTTP answer, if there was one


class Refusal(ServerError):
    """The server is alive, and rejects what it was asked."""


class Unreachable(ServerError):
    """The call never reached the server."""


class Server:
    def __init__(self, url: str, key: str) -> None:
        self.url, self.key = url, key
        self.role = ""  # a request takes one server of each role that the pool has
        self.settings: dict[str, Any] = {}
        self.load = 0  # this process's requests that are assigned to it now
        self.queued = 0  # everybody's requests that it last reported as waiting
        self.running = 0
        self.was_busy = False
        self.served = 0
        self.loading_weights = False
        self.leaving = False  # somebody else has told it to finish its requests and stop
        self.lost: asyncio.Future[ServerError] = asyncio.Future()
        # Calls that leave a server which outlives the run fit for the next one.
        self.farewells: list[tuple[str, dict[str, Any]]] = []
        self._exchanges: set[asyncio.Task[Any]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def within(self, seconds: float, calls: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await calls
        except TimeoutError:
            raise ServerError(f"{self.url} did not answer within {seconds:g} seconds.") from None

    async def get(self, route: str, seconds: float) -> Any:
        return self._parsed(await self.within(seconds, self.ask("GET", route)))

    async def post(self, route: str, **body: Any) -> Any:
        return await self.post_bytes(route, json.dumps(body).encode())

    async def post_bytes(self, route: str, body: bytes) -> Any:
        return self._parsed(await self.ask("POST", route, body))

    async def ask(self, method: str, route: str, body: bytes | None = None) -> bytes:
        if not self.lost.done():
            exchange = asyncio.create_task(self._exchange(method, route, body))
            self._exchanges.add(exchange)
            try:
                return await exchange
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
            finally:
                self._exchanges.discard(exchange)
        raise ServerError(str(self.lost.result()))

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "***") if self.key else text

    def lose(self, why: ServerError) -> None:
        """Fail every call, those that wait included."""
        if not self.lost.done():
            self.lost.set_result(why)
            for exchange in self._exchanges:
                exchange.cancel()

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FAREWELL_SECONDS):
                for route, body in self.farewells:
                    with suppress(ServerError):
                        await self._exchange("POST", route, json.dumps(body).encode())
        await self._session.close()

    def _parsed(self, answer: bytes) -> Any:
        """Only in the caller's task: answers that waited for it as many small lists would cost full collections."""
        try:
            return json.loads(answer or "null")
        except ValueError:
            raise ServerError(f"{self.url} does not answer in JSON, so it is not a model server.") from None

    async def _exchange(self, method: str, route: str, body: bytes | None) -> bytes:
        try:
            async with self._session.request(method, self.url + route, data=body, allow_redirects=False) as response:
                answer = await response.read()
            if response.status == 200:
                return answer
        except (aiohttp.ClientError, OSError, ValueError) as error:
            kind = Unreachable if isinstance(error, aiohttp.ClientConnectorError) else ServerError
            raise kind(f"{self.url} gave no answer to {route}. {describe(error)}") from None
        text = self.without_key(answer.decode(errors="replace"))[:500]
        failure = Refusal if 400 <= response.status < 500 else ServerError
        raise failure(f"{self.url} answered {route} with {response.status}: {text}", response.status)
