"""The options of the engine sglang, and what it refuses."""

import importlib.util
import os
import secrets
import shlex
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from relax_core import UserError, option
from relax_core.builtin.sglang.engine import SglangEngine
from relax_core.builtin.sglang.sources import KEY_VARIABLE, Attached, Launched, Source
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.job import Job


@dataclass
class Sglang(EngineFactory):
    default_sync = "files"

    servers: int = option(1, "How many servers to start.", at_least=1)
    command: str | None = option(None, "Starts a server. Default: this Python, with -m sglang.launch_server.")
    args: str = option("", "More of SGLang's flags, such as --mem-fraction-static 0.6.")
    gpus: list[int] = option([], "GPUs to divide among the servers, each of which is tensor-parallel over its share.")
    urls: list[str] = option([], f"Use these running servers and start none. Their admin key is in {KEY_VARIABLE}.")
    timeout: float = option(60.0, "A server that is silent for this many seconds has hung.", above=0)

    @property
    def is_remote(self) -> bool:
        return any(urlsplit(url).hostname not in ("127.0.0.1", "::1", "localhost") for url in self.urls)

    def prepare(self, job: Job) -> None:
        config = job.config
        if job.ranks.size > 1 or (config.run.ranks or 1) > 1:
            raise UserError("The engine sglang works with one training rank so far. Use one, or engine.name=embedded.")
        if config.rollout.top_p < 1:
            raise UserError("The engine sglang needs rollout.top_p=1, since SGLang's log-probs leave top-p out.")
        if config.run.deterministic:
            raise UserError("The engine sglang cannot keep run.deterministic: a server's batches vary with timing.")
        job.deterministic = False
        if self.urls:
            self._check_urls()
        else:
            self._check_launch()

    def start(self, job: Job, max_length: int) -> Engine:
        self.prepare(job)
        path = str(Path(job.model_path).absolute()) if Path(job.model_path).is_dir() else job.model_path
        return SglangEngine(job, max_length, path, partial(self._sources, job, path), self.timeout)

    def _sources(self, job: Job, path: str, label: str) -> list[Source]:
        if self.urls:
            return [Attached(url.rstrip("/"), _admin_key(), self.timeout) for url in self.urls]
        dtype = str(job.dtype).removeprefix("torch.")
        command = [*self._command(), "--model-path", path, "--dtype", dtype, "--weight-version", label]
        command += ["--skip-tokenizer-init", "--log-level-http", "warning"]
        gpus, size = self._gpu_names(), len(self.gpus) // self.servers
        command += ["--tp-size", str(size)] if gpus else []
        shares = [",".join(gpus[index * size : (index + 1) * size]) for index in range(self.servers)]
        key = secrets.token_urlsafe(32)
        return [
            Launched(command, {"CUDA_VISIBLE_DEVICES": share} if share else {}, key, job.config.run.timeout)
            for share in shares
        ]

    def _command(self) -> list[str]:
        try:
            start = shlex.split(self.command or "") or [sys.executable, "-m", "sglang.launch_server"]
            return [*start, *shlex.split(self.args)]
        except ValueError as error:
            raise UserError(f"engine.command or engine.args is not a command line: {error}.") from None

    def _gpu_names(self) -> list[str]:
        """engine.gpus counts among the GPUs that the run may see."""
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return list(map(str, self.gpus))
        names = [name for name in visible.split(",") if name]
        if any(gpu >= len(names) for gpu in self.gpus):
            raise UserError(f"engine.gpus has {max(self.gpus)}, but CUDA_VISIBLE_DEVICES lists {len(names)} GPUs.")
        return [names[gpu] for gpu in self.gpus]

    def _check_launch(self) -> None:
        command = self._command()
        if any("api-key" in word or KEY_VARIABLE in word for word in command):
            raise UserError("engine: a key in the command would be saved with the run. Relax makes one by itself.")
        if len(self.gpus) % self.servers or len(set(self.gpus)) < len(self.gpus) or min(self.gpus, default=0) < 0:
            raise UserError(f"engine.gpus must be distinct GPUs that divide evenly among {self.servers} servers.")
        self._gpu_names()
        if not self.command and not importlib.util.find_spec("sglang"):
            raise UserError(
                "SGLang is not installed here. Install it, or name another environment's with "
                "engine.command='/path/to/python -m sglang.launch_server', or give engine.urls."
            )
        if not shutil.which(command[0]):
            raise UserError(f"engine.command: {command[0]} is not a program.")

    def _check_urls(self) -> None:
        if self.command or self.args or self.gpus or self.servers > 1:
            raise UserError("engine.urls starts no server, so it goes without servers, command, args and gpus.")
        for url in self.urls:
            if "@" in url:
                raise UserError(f"engine.urls holds a login, which would be saved with the run. Use {KEY_VARIABLE}.")
            if not _is_address(url):
                raise UserError(f"engine.urls must be like http://host:port, unlike {url!r}.")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise UserError("engine.urls names a server twice.")
        _admin_key()


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.query
    except ValueError:
        return False


def _admin_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(f"engine.urls needs the servers' admin key, as one line of ASCII in {KEY_VARIABLE}.")
    return key
