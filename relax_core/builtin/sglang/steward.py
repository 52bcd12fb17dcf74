"""What the pool does with an SGLang server: checks it, stops its requests, and changes its weights."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakSet

from relax_core.builtin.sglang.delivery import Checkpoint, Delivery
from relax_core.errors import UserError
from relax_core.interfaces.bridge import read_model_config
from relax_core.job import Job
from relax_core.serving.pool import Crew, Steward
from relax_core.serving.server import Refusal, Server, ServerError

SETTINGS = (
    "device", "tp_size", "pp_size", "dp_size", "custom_weight_loader", "disaggregation_bootstrap_port",
    "quantization",
)  # fmt: skip
IDLE_POLL_SECONDS, IDLE_POLLS = 0.01, 100


class SglangSteward(Steward):
    def __init__(self, job: Job, max_length: int, path: str, timeout: float, *, colocated: bool) -> None:
        """`path` is the checkpoint as servers find it."""
        self._job, self._max_length, self._timeout = job, max_length, timeout
        self._colocated = colocated
        self._model_type = read_model_config(job.model_path).get("model_type")
        self.base = Checkpoint(path)
        self.delivery: Delivery = self.base
        # Servers name their weights "RUN-VERSION", so that no other run's are taken for these.
        self._run, self.version = job.ranks.on_first(lambda: secrets.token_hex(6)), 0
        self.base_label = f"{self._run}-0-base"
        self._sampling: WeakSet[Server] = WeakSet()  # those that have this run's weights, and that it has not paused
        self._halts = 0

    def version_of(self, label: str) -> int | None:
        run, *rest = label.split("-")
        return int(rest[0]) if run == self._run else None

    async def probe(self, server: Server) -> None:
        # /server_info passes through the scheduler, and so shows one that hangs. Loading weights holds that up.
        route = "/model_info" if server.loading_weights else "/server_info"
        try:
            await server.within(self._timeout, server.ask("GET", route))
            await self._read_load(server)
        except ServerError:
            if route == "/model_info" or not server.loading_weights:
                raise
        if server in self._sampling and not server.loading_weights:
            label = (await server.get("/model_info", self._timeout)).get("weight_version")
            if self.version_of(str(label)) is None:
                raise ServerError(f"{server.url} has the weights {label!r}, which are not this run's.")
            halts = self._halts
            try:
                await server.within(self._timeout, server.ask("GET", "/ready"))
            except ServerError as error:
                server.leaving = error.status == 503 and server in self._sampling and halts == self._halts

    async def admit(self, server: Server) -> None:
        key, about = self._job.engine_key, await server.get("/server_info", self._timeout)
        served = (await server.get("/model_info", self._timeout)).get("model_type")
        if served != self._model_type:
            raise UserError(f"{key}: {server.url} serves a {served} model, which {self._job.config.model.path} is not.")
        if (room := about["max_req_len"]) < self._max_length:
            raise UserError(
                f"{key}: {server.url} holds {room} tokens, but a prompt and reply may take {self._max_length}."
            )
        if about.get("speculative_algorithm"):
            raise UserError(f"{key}: {server.url} decodes speculatively, which ignores the seeds of requests.")
        if self._job.replays_routing and not about.get("enable_return_routed_experts"):
            raise UserError(
                f"{key}: {server.url} needs --enable-return-routed-experts, or set model.replay_routing=false."
            )
        keeps_weights = about.get("enable_memory_saver") and about.get("enable_weights_cpu_backup")
        if self._colocated and about["device"] != "cpu" and not keeps_weights:
            raise UserError(f"{key}.colocated: {server.url} needs --enable-memory-saver --enable-weights-cpu-backup.")
        server.settings = {name: about.get(name) for name in SETTINGS}
        server.role = about.get("disaggregation_mode", "null").removesuffix("null")
        server.farewells += [
            ("/abort_request", {"abort_all": True}),
            ("/resume_memory_occupation", {}),
            ("/continue_generation", {}),
        ]

    async def equip(self, crew: Crew) -> None:
        await crew.each(self._take_over)
        for server in crew.servers:
            is_new = (await server.get("/model_info", self._timeout)).get("weight_version") == self.base_label
            # An adapter needs the base beneath it.
            needs_base = not is_new and (self.delivery is self.base or self.delivery.request_fields)
            await self._send(crew, [self.base] if needs_base else [])
        await self._send(crew, [] if self.delivery is self.base else [self.delivery])
        await crew.each(self.commit)

    async def interrupt(self, server: Server) -> None:
        await server.post("/abort_request", abort_all=True)

    async def halt(self, server: Server) -> None:
        """Open requests are answered with the tokens that they have, and new ones wait."""
        self._sampling.discard(server)
        self._halts += 1
        await self.interrupt(server)
        # A server that is still busy when it is paused sleeps for a second before it looks again.
        for _ in range(IDLE_POLLS):
            await self._read_load(server)
            if not (server.load or server.running or server.queued):
                break
            await asyncio.sleep(IDLE_POLL_SECONDS)
        await server.post("/pause_generation", mode="abort")

    async def release(self, server: Server) -> None:
        await self.halt(server)
        await self._flush(server)
        await server.post("/release_memory_occupation")

    async def regain(self, server: Server) -> None:
        await server.post("/resume_memory_occupation")
        await self._resume(server)

    async def commit(self, server: Server) -> None:
        """The last step of an update."""
        await self._flush(server)
        await server.post("/update_weight_version", new_version=f"{self._run}-{self.version}", abort_all_requests=False)
        await self._resume(server)

    async def _resume(self, server: Server) -> None:
        await server.post("/continue_generation")
        self._sampling.add(server)

    async def _flush(self, server: Server) -> None:
        """With a timeout, it first waits for the last results and transfers of the aborted requests."""
        await server.ask("POST", f"/flush_cache?timeout={self._timeout:g}")

    async def _take_over(self, server: Server) -> None:
        """A run that was killed may have left it busy, paused, without memory or in the middle of an update."""
        await server.post("/resume_memory_occupation")
        await server.post("/continue_generation")
        await self.halt(server)
        with suppress(Refusal):
            await server.post("/end_weight_update")

    async def _send(self, crew: Crew, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            parcels = iter(await asyncio.to_thread(delivery.again))
            while crew.servers and (parcel := await asyncio.to_thread(next, parcels, None)):
                await parcel(crew)

    async def _read_load(self, server: Server) -> None:
        loads = (await server.get("/v1/loads", self._timeout))["loads"]
        server.running = sum(load["num_running_reqs"] for load in loads)
        server.queued = sum(load["num_waiting_reqs"] + load.get("num_unreceived_reqs", 0) for load in loads)
