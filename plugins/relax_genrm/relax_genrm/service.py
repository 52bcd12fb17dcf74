"""The judges behind HTTP."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from relax_core import RunError
from relax_core.serving.sources import is_address, is_loopback
from relax_genrm import protocol
from relax_genrm.instances import default_name
from relax_genrm.judge import Busy, Judge, NoVerdict

# The second is for clients that were written for a service mounted there.
PREFIXES = ("", "/genrm")
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class _Refused(Exception):
    def __init__(self, status: int, error: str, route_keys: list[str] | None = None) -> None:
        self.status, self.failure = status, protocol.Failure(error=error, route_keys=route_keys)


class _Instance:
    """It has its own threads and its own limit, so that a judge that is flooded or down leaves the others alone."""

    def __init__(self, judge: Judge, max_requests: int) -> None:
        self._judge, self._max_requests = judge, max_requests
        self._threads = ThreadPoolExecutor(max_requests, judge.key)
        self._counts: dict[str, Any] = dict.fromkeys(("in_flight", "answered", "failed", "rejected", "seconds"), 0)

    def health(self) -> protocol.InstanceHealth:
        live, wanted = self._judge.census()
        return protocol.InstanceHealth(status="healthy" if live else "unhealthy", live_engines=live, num_engines=wanted)

    def metrics(self) -> protocol.InstanceMetrics:
        settings, (live, wanted) = self._judge.settings, self._judge.census()
        size = {"num_gpus": settings.gpus or 0, "num_engines": wanted, "live_engines": live}
        return protocol.InstanceMetrics(model_path=settings.model, **size, **self._counts)

    async def generate(self, asked: protocol.GenerateRequest) -> str:
        counts, key = self._counts, self._judge.key
        if not (is_live := self._judge.census()[0]) or counts["in_flight"] >= self._max_requests:
            counts["rejected"] += 1
            raise _Refused(429, f"{key} is full.") if is_live else _Refused(503, f"{key} has no live engine.")
        counts["in_flight"] += 1
        started = time.perf_counter()
        try:
            text = await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, asked)
        except (NoVerdict, RunError) as error:
            counts["failed"] += 1
            raise _Refused(503 if isinstance(error, Busy | RunError) else 422, str(error)) from None
        finally:
            counts["in_flight"] -= 1
        counts["answered"] += 1
        counts["seconds"] += time.perf_counter() - started
        return text

    def _answer(self, asked: protocol.GenerateRequest) -> str:
        changes = asked.sampling_params.model_dump(exclude_none=True) if asked.sampling_params else {}
        sampling = dataclasses.replace(self._judge.settings.sampling, **changes)
        chat = [message.model_dump() for message in asked.messages]
        (answer,) = self._judge.generate([chat], sampling, secrets.randbits(63))
        if isinstance(answer, NoVerdict):
            raise answer
        return answer.text


class Service:
    def __init__(self, judges: Mapping[str, Judge], token: str, max_requests: int, max_body_bytes: int) -> None:
        """The judges are running. With no `token`, it answers only requests that were meant for this machine."""
        self._instances = {name: _Instance(judge, max_requests) for name, judge in judges.items()}
        self._default, self._token, self._max_body_bytes = default_name(judges), token, max_body_bytes
        self.application = web.Application(middlewares=[self._guarded], client_max_size=max_body_bytes)
        for prefix in PREFIXES:
            self.application.router.add_post(f"{prefix}/generate", self._generate)
            for name, handler in (("health", self._health), ("metrics", self._metrics), ("openapi.json", _schema)):
                self.application.router.add_get(f"{prefix}/{name}", handler)

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._authorise(request)
            return await handler(request)
        except _Refused as refusal:
            return _json(refusal.failure, refusal.status)

    def _authorise(self, request: web.Request) -> None:
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                raise _Refused(401, protocol.FAILURES[401])
        # Any web page can have a browser post to a loopback address, or point a name of its own at one.
        elif "Origin" in request.headers or not (is_address(url := f"http://{request.host}") and is_loopback(url)):
            raise _Refused(403, protocol.FAILURES[403])

    async def _generate(self, request: web.Request) -> web.Response:
        too_large = _Refused(413, f"The body is over {self._max_body_bytes} bytes.")
        if (request.content_length or 0) > self._max_body_bytes:
            raise too_large
        try:
            asked = protocol.GenerateRequest.model_validate_json(await request.read())
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except ValidationError as error:
            first = error.errors()[0]
            raise _Refused(422, f"{'.'.join(map(str, first['loc']))[:200] or 'body'}: {first['msg']}") from None
        if (name := self._default if asked.route_key is None else asked.route_key) not in self._instances:
            keys = list(self._instances)
            problem = "There is no default judge" if name is None else f"There is no judge named {name!r:.80}"
            raise _Refused(
                400 if name is None else 404, f"{problem}. Set route_key to one of: {', '.join(keys)}.", keys
            )
        return _json(protocol.GenerateResponse(response=await self._instances[name].generate(asked)))

    async def _health(self, request: web.Request) -> web.Response:
        instances = {name: instance.health() for name, instance in self._instances.items()}
        if down := [name for name, health in instances.items() if not health.live_engines]:
            error = f"No live engine: {', '.join(down)}."
            return _json(protocol.Health(status="unhealthy", error=error, instances=instances))
        return _json(protocol.Health(status="healthy", instances=instances))

    async def _metrics(self, request: web.Request) -> web.Response:
        instances = {name: instance.metrics() for name, instance in self._instances.items()}
        default = instances[self._default].model_dump() if self._default else {}
        return _json(protocol.Metrics(**default, instances=instances))


async def _schema(request: web.Request) -> web.Response:
    return web.json_response(protocol.openapi())


def _json(message: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(
        text=message.model_dump_json(exclude_none=True), status=status, headers=HEADERS.get(status)
    )
