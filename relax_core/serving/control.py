"""The HTTP routes by which an operator lists a run's servers, adds some and removes some."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from relax_core.config_parser import parse_options
from relax_core.errors import UserError
from relax_core.options import option
from relax_core.serving.pool import DRAIN_SECONDS
from relax_core.serving.scaling import Busy, Operation, Rejected, Scaler, url_of
from relax_core.serving.sources import is_address

MODEL_NAME = "default"


@dataclass
class ScaleOut:
    model_name: str = option(MODEL_NAME, "A run has one model.", choices=[MODEL_NAME])
    num_replicas: int = option(0, "The total to reach.", at_least=0)
    engine_urls: list[str] = option([], "Counts if num_replicas is 0.")
    timeout_secs: float | None = option(None, "How long to wait.", above=0)

    @property
    def urls(self) -> list[str]:
        if not all(map(is_address, self.engine_urls)):
            raise UserError("engine_urls must be like http://host:port.")
        return [url.rstrip("/") for url in self.engine_urls]


@dataclass
class ScaleIn(ScaleOut):
    force: bool = False
    dry_run: bool = False


class Control:
    def __init__(self, scaler: Scaler, key: str, version: Callable[[], int]) -> None:
        self._scaler, self._bearer, self._version = scaler, f"Bearer {key}".encode(), version
        app = web.Application(middlewares=[self._guard])
        app.add_routes([
            web.get("/rollout/engines", self._engines),
            web.post("/rollout/scale_out", self._scale_out),
            web.post("/rollout/scale_in", self._scale_in),
            web.get("/rollout/scale_{direction:out|in}", self._list),
            web.get("/rollout/scale_{direction:out|in}/{id}", self._show),
            web.post("/rollout/scale_{direction:out}/{id}/cancel", self._cancel),
        ])  # fmt: skip
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def open(self, host: str, port: int) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), self._bearer):
            return web.json_response({"detail": "This needs the admin key, as a bearer token."}, status=401)
        try:
            return await handler(request)
        except (Rejected, UserError) as error:
            return web.json_response({"detail": str(error)}, status=409 if isinstance(error, Busy) else 400)

    async def _engines(self, request: web.Request) -> web.Response:
        pool = self._scaler.pool
        engines = [
            {"engine_id": each.id, "url": url_of(each), "status": each.state, "is_healthy": each.server in pool.servers}
            for each in pool.members
        ]
        grouped = [{"rank": each.id, "url": url_of(each), "status": each.state.lower()} for each in pool.members]
        model = {"engines": engines, "engine_groups": [{"engines": grouped}]}
        return web.json_response({"models": {MODEL_NAME: model}, "total_engines": len(engines)})

    async def _scale_out(self, request: web.Request) -> web.Response:
        asked = parse_options(ScaleOut, await _body(request))
        return _receipt(self._scaler.scale_out(asked.num_replicas, asked.urls, asked.timeout_secs))

    async def _scale_in(self, request: web.Request) -> web.Response:
        asked = parse_options(ScaleIn, await _body(request))
        seconds = 0 if asked.force else asked.timeout_secs or DRAIN_SECONDS
        return _receipt(self._scaler.scale_in(asked.num_replicas, asked.urls, seconds, dry_run=asked.dry_run))

    async def _list(self, request: web.Request) -> web.Response:
        found = list(map(self._described, self._operations(request).values()))
        return web.json_response({"requests": found, "total_count": len(found)})

    async def _show(self, request: web.Request) -> web.Response:
        return web.json_response(self._described(self._operation(request)))

    async def _cancel(self, request: web.Request) -> web.Response:
        if (operation := self._operation(request)).outcome:
            raise Busy(f"The operation has ended as {operation.outcome}.")
        operation.cancelled.set()
        return _receipt(operation)

    def _operations(self, request: web.Request) -> dict[str, Operation]:
        return {
            id: each
            for id, each in self._scaler.operations.items()
            if each.direction == request.match_info["direction"]
        }

    def _operation(self, request: web.Request) -> Operation:
        if not (operation := self._operations(request).get(request.match_info["id"])):
            raise web.HTTPNotFound(text='{"detail": "No operation has this id."}', content_type="application/json")
        return operation

    def _described(self, operation: Operation) -> dict[str, Any]:
        members, ids = operation.members, [member.id for member in operation.members]
        about = {
            "request_id": operation.id,
            "status": operation.status,
            "model_name": MODEL_NAME,
            "num_replicas": operation.num_replicas,
            "engine_urls": [url for member in members if (url := operation.urls.get(member) or url_of(member))],
            "failed_engines": [member.id for member in operation.errors],
            "created_at": operation.created_at,
            "updated_at": operation.ended_at or operation.created_at,
            "error_message": next(iter(operation.errors.values()), None),
        }
        if operation.direction == "out":
            return about | {"engine_ids": ids, "weight_version": self._version()}
        return about | {"selected_engines": ids, "removed_engines": [each.id for each in members if each.keeper.done()]}


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        if isinstance(body := await request.json(), dict):
            return body
    except (ValueError, RecursionError):
        pass
    raise Rejected("The body must be a JSON object.")


def _receipt(operation: Operation) -> web.Response:
    message = f"{len(operation.members)} servers to {'add' if operation.direction == 'out' else 'remove'}."
    return web.json_response({"request_id": operation.id, "status": operation.status, "message": message})
