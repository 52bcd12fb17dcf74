"""Checks each request's caller, key and size, and hands it to its rollout."""

import json
import os
from collections.abc import Mapping
from functools import partial

import xxhash
from aiohttp import web

from relax_agents.gateway import chat, messages, responses
from relax_agents.gateway.addresses import GatewaySettings
from relax_agents.gateway.api import Api, Event
from relax_agents.session import Refusal, Session
from relax_agents.values import strict_json
from relax_core import UserError
from relax_core.errors import describe

APIS: dict[str, Api] = {"chat/completions": chat, "responses": responses, "messages": messages}
# Clients differ on whether a base URL ends with /v1. NeMo Gym names the rollout in the path.
PREFIXES = ("", "/v1", "/ng-rollout/{key}/v1")
BACKLOG = 4096


class Gateway:
    def __init__(self, settings: GatewaySettings, sessions: Mapping[str, Session]) -> None:
        self._settings, self._sessions = settings, sessions
        self._runner: web.AppRunner | None = None

    async def start(self, rank: int) -> str:
        """Its URL."""
        settings = self._settings
        application = web.Application(client_max_size=settings.max_body_mib << 20)
        for prefix in PREFIXES:
            application.add_routes(
                web.post(f"{prefix}/{path}", partial(self._handle, api)) for path, api in APIS.items()
            )
        # A reply that its caller gave up on was never seen, and so must not be trained.
        self._runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=1
        )
        await self._runner.setup()
        port = settings.port and settings.port + rank
        try:
            await web.TCPSite(self._runner, settings.host, port, backlog=BACKLOG).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise UserError(f"agent.gateway: cannot listen on {settings.host}, port {port}. {reason}.") from error
        host, port = self._runner.addresses[0][:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _handle(self, api: Api, request: web.Request) -> web.Response:
        try:
            self._session(request)
            data = await self._read(request)
            session = self._session(request)  # It may have ended meanwhile.
            try:
                body = strict_json(data)
                ask = api.read(body)
            except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise Refusal(f"The request is malformed. {describe(error)}") from error
            turn = await session.ask(ask)
        except Refusal as refusal:
            return web.json_response(api.error(refusal), status=refusal.status)
        answer = api.write(body, turn, xxhash.xxh3_64_hexdigest(b"%d" % len(session.forest.turns), session.order.seed))
        if not body.get("stream"):
            return web.json_response(answer)
        return web.Response(text="".join(map(_framed, api.events(body, answer))), content_type="text/event-stream")

    def _session(self, request: web.Request) -> Session:
        if not (request.remote and self._settings.allows(request.remote)):
            raise Refusal("This address is not in agent.gateway.allow.", "address_not_allowed", 403)
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        key = request.match_info.get("key") or request.headers.get("x-api-key") or bearer
        if not (session := self._sessions.get(key)):
            raise Refusal("The key is not that of a running rollout.", "invalid_api_key", 401)
        return session

    async def _read(self, request: web.Request) -> bytes:
        too_large = Refusal(f"The request is larger than {self._settings.max_body_mib} MiB.", "request_too_large", 413)
        if (request.content_length or 0) > self._settings.max_body_mib << 20:
            raise too_large
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None


def _framed(event: Event) -> str:
    name, data = event
    return (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
