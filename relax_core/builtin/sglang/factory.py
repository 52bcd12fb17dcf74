"""The options of the engine sglang, and what it refuses."""

import importlib.util
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from relax_core import UserError, option
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.program import KEY_VARIABLE, SglangProgram
from relax_core.builtin.sglang.steward import SglangSteward
from relax_core.interfaces.bridge import read_model_config
from relax_core.interfaces.engine import EngineFactory
from relax_core.interfaces.launcher import Demand
from relax_core.job import Job
from relax_core.serving.control import Control
from relax_core.serving.fleet import Fleet
from relax_core.serving.pool import Pool
from relax_core.serving.scaling import MOST_SERVERS, Scaler
from relax_core.serving.sources import Attached, Launched, Source, is_address, is_loopback


@dataclass
class Sglang(EngineFactory):
    reads_media = True

    servers: int = option(1, "How many servers to start.", at_least=1, at_most=MOST_SERVERS)
    gpus_each: int | None = option(None, "GPUs of each server, over which it is tensor-parallel.", at_least=1)
    gpus: list[int] = option([], "In place of gpus_each: the GPUs of this machine to divide among the servers.")
    colocated: bool = option(False, "The servers take turns with the trainer on its GPUs.")
    prefill_servers: int = option(
        0, "So many of the servers only read prompts, and the others only decode.", at_least=0
    )
    max_servers: int | None = option(None, "Add servers up to this many while requests queue.", at_most=MOST_SERVERS)
    control: str | None = option(None, f"HOST:PORT of the routes that scale the pool. Their key is in {KEY_VARIABLE}.")
    command: str | None = option(None, "Starts a server. Default: this Python, with -m sglang.launch_server.")
    args: str = option("", "More of SGLang's flags, such as --mem-fraction-static 0.6.")
    urls: list[str] = option([], f"Use these running servers and start none. Their admin key is in {KEY_VARIABLE}.")
    timeout: float = option(60.0, "A server that is silent for this many seconds has hung.", above=0)

    def __post_init__(self) -> None:
        self.flags: list[str] = []  # those that the weight sync needs

    @property
    def is_remote(self) -> bool:
        return not all(map(is_loopback, self.urls))

    def prepare(self, job: Job) -> None:
        self.job, self._key = job, job.engine_key
        if job.config.run.deterministic:
            raise UserError("The engine sglang cannot keep run.deterministic: a server's batches vary with timing.")
        job.deterministic = False
        if job.replays_routing:
            _require_reported_experts(job.model_path)
        in_cluster = job.launcher.spans_machines and not self.urls
        self.default_sync = "shared" if self.colocated else "broadcast" if in_cluster else "files"
        if self.control:
            self._check_control()
        if self.urls:
            self._check_urls()
        else:
            self._check_launch()
            job.demands[self._key] = Demand(self._key, self.servers, self.gpus_each, self.colocated, tuple(self.gpus))

    def start(self, job: Job, max_length: int) -> SglangEngine:
        self.prepare(job)
        path = str(Path(job.model_path).absolute()) if Path(job.model_path).is_dir() else job.model_path
        steward = SglangSteward(job, max_length, path, self.timeout, colocated=self.colocated)
        key = self._admin_key() if self.urls or self.control else job.ranks.on_first(lambda: secrets.token_hex(32))
        launch = None if self.urls else partial(self._launched, job, self._model_flags(job, steward), key)
        attach = partial(Attached, key=key, ready_route="/model_info")
        with ExitStack() as stack:
            stack.callback(lambda: steward.delivery.close())
            stack.callback((fleet := Fleet(job, steward, key)).close)
            fleet.start(
                [*map(launch, range(self.servers))] if launch else [attach(url.rstrip("/")) for url in self.urls]
            )
            fleet.lead(partial(self._open_to_scaling, fleet, steward, launch, attach, stack))
            engine = SglangEngine(job, max_length, steward, fleet, resources := ExitStack())
            if self.colocated:
                job.colocated.append(engine)
                stack.callback(job.colocated.remove, engine)
            resources.push(stack.pop_all())
        return engine

    def start_scorer(self, job: Job, max_length: int) -> SglangEngine:
        return self.start(job, max_length + 1)

    async def _open_to_scaling(
        self, fleet: Fleet, steward: SglangSteward, launch: Callable[[int], Source] | None,
        attach: Callable[[str], Source], stack: ExitStack, pool: Pool,
    ) -> None:  # fmt: skip
        if pool.roles not in ([""], ["decode", "prefill"]):
            raise UserError(f"{self._key}.urls needs both prefill and decode servers, or neither.")
        scaler = Scaler(pool, launch, attach)
        stack.callback(lambda: fleet.background.wait(scaler.close()))
        if self.max_servers:
            scaler.follow_queues(self.max_servers)
        if self.control:
            control, address = (
                Control(scaler, self._admin_key(), lambda: steward.version),
                urlsplit(f"//{self.control}"),
            )
            stack.callback(lambda: fleet.background.wait(control.close()))
            try:
                await control.open(str(address.hostname), address.port or 0)
            except OSError as error:
                raise UserError(f"{self._key}.control: cannot listen on {self.control}: {error.strerror}.") from None

    def _model_flags(self, job: Job, steward: SglangSteward) -> list[str]:
        flags = ["--model-path", steward.base.path, "--dtype", str(job.dtype).removeprefix("torch.")]
        flags += ["--weight-version", steward.base_label, "--log-level-http", "warning", *self.flags]
        flags += [] if job.uses_media else ["--skip-tokenizer-init"]
        flags += ["--enable-return-routed-experts"] if job.replays_routing else []
        flags += ["--enable-memory-saver", "--enable-weights-cpu-backup"] if self.colocated and job.on_gpu else []
        size = self.gpus_each or len(self.gpus) // self.servers
        return flags + (["--tp-size", str(size)] if size else [])

    def _launched(self, job: Job, flags: list[str], key: str, index: int) -> Source:
        role = "prefill" if index < self.prefill_servers else "decode" if self.prefill_servers else ""
        program = SglangProgram([*self._command(), *flags], role, key)
        running = partial(job.launcher.running, job, job.demands[self._key], index, program)
        return Launched(running, key, "/ready", job.config.run.timeout)

    def _command(self) -> list[str]:
        try:
            start = shlex.split(self.command or "") or [sys.executable, "-m", "sglang.launch_server"]
            return [*start, *shlex.split(self.args)]
        except ValueError as error:
            raise UserError(f"{self._key}.command or {self._key}.args is not a command line: {error}.") from None

    def _check_launch(self) -> None:
        key, command = self._key, self._command()
        if any("api-key" in word or KEY_VARIABLE in word for word in command):
            raise UserError(f"{key}: a key in the command would be saved with the run. Relax makes one by itself.")
        if len(self.gpus) % self.servers or len(set(self.gpus)) < len(self.gpus) or min(self.gpus, default=0) < 0:
            raise UserError(f"{key}.gpus must be distinct GPUs that divide evenly among {self.servers} servers.")
        if self.gpus and self.gpus_each not in (None, len(self.gpus) // self.servers):
            raise UserError(f"{key}.gpus has {len(self.gpus)} GPUs, which is not {key}.servers times {key}.gpus_each.")
        if self.prefill_servers >= self.servers:
            raise UserError(f"{key}.prefill_servers must be less than {key}.servers, which counts them too.")
        if self.max_servers is not None and self.max_servers < self.servers:
            raise UserError(f"{key}.max_servers is less than {key}.servers.")
        if self.job.launcher.spans_machines:
            return  # This machine need not be one of the servers'.
        if not self.command and not importlib.util.find_spec("sglang"):
            raise UserError(
                "SGLang is not installed here. Install it, or name another environment's with "
                f"{key}.command='/path/to/python -m sglang.launch_server', or give {key}.urls."
            )
        if not shutil.which(command[0]):
            raise UserError(f"{key}.command: {command[0]} is not a program.")

    def _check_urls(self) -> None:
        key = self._key
        for name in ("command", "args", "gpus", "gpus_each", "prefill_servers", "max_servers", "servers"):
            if getattr(self, name) != getattr(Sglang(), name):
                raise UserError(f"{key}.urls starts no server, so it goes without {key}.{name}.")
        for url in self.urls:
            if "@" in url:
                raise UserError(f"{key}.urls holds a login, which would be saved with the run. Use {KEY_VARIABLE}.")
            if not is_address(url):
                raise UserError(f"{key}.urls must be like http://host:port, unlike {url!r}.")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise UserError(f"{key}.urls names a server twice.")
        self._admin_key()

    def _check_control(self) -> None:
        if not (is_address(url := f"http://{self.control}") and urlsplit(url).port and not urlsplit(url).path):
            raise UserError(f"{self._key}.control must be like 127.0.0.1:8000, unlike {self.control!r}.")
        self._admin_key()

    def _admin_key(self) -> str:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            asker = f"{self._key}.{'urls' if self.urls else 'control'}"
            raise UserError(f"{asker} needs an admin key, as one line of ASCII in {KEY_VARIABLE}.")
        return key


def _require_reported_experts(path: str) -> None:
    """Such a server would load the weights, and then fail for want of the setting."""
    config = read_model_config(path)
    text = config.get("text_config") or config
    if "top_k_experts" in text and "num_experts_per_tok" not in text:
        raise UserError(
            f"SGLang cannot report the experts of {path}, whose config has no num_experts_per_tok. "
            "Set model.replay_routing=false, or engine.name=embedded."
        )
