"""The server in a sampling process. It answers only the run that started it, one call at a time."""

import asyncio
import hmac
import json
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from safetensors.torch import load, save

from relax_core.config_parser import load_config
from relax_core.errors import describe
from relax_core.job import Job
from relax_diffusion.rollout import ImageRequest
from relax_diffusion.sampler import Sampler
from relax_diffusion.workers import TOKEN_VARIABLE

MAX_BODY_BYTES = 2**33

Query = Mapping[str, str]


class Worker:
    def __init__(self, sampler: Sampler, token: str) -> None:
        self._sampler, self._authorization = sampler, f"Bearer {token}".encode()
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._received: set[str] = set()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_get("/health", self._handler(lambda body, query: None))
        for route, call in {"/sample": self._sample, "/weights": self._weights, "/adapter": self._adapter}.items():
            application.router.add_post(route, self._handler(call))
        return application

    def _handler(
        self, call: Callable[[bytes, Query], bytes | None]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                return web.Response(status=401)
            try:
                answer = self._thread.submit(call, await request.read(), request.query)
                return web.Response(body=await asyncio.wrap_future(answer))
            except Exception as error:
                return web.Response(status=500, text=describe(error))

        return handle

    def _sample(self, body: bytes, query: Query) -> bytes:
        fields = json.loads(body)
        return save(vars(self._sampler.sample(ImageRequest(**fields | {"grid": tuple(fields["grid"])}))))

    def _weights(self, body: bytes, query: Query) -> None:
        """The last call names the version."""
        self._received |= self._sampler.load_weights(load(body).items())
        if "version" in query:
            received, self._received = self._received, set()
            self._sampler.require_all(received)
            self._sampler.version = int(query["version"])

    def _adapter(self, body: bytes, query: Query) -> None:
        self._sampler.load_weights(self._sampler.merged(load(body)))
        self._sampler.version = int(query["version"])


def main(config: str, host: str, port: str) -> None:
    job = Job(load_config(config))
    worker = Worker(Sampler(job, offload=job.config.engine["offload"]), os.environ[TOKEN_VARIABLE])
    web.run_app(worker.application(), host=host, port=int(port), print=None, handle_signals=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
