"""The pool behind the engine interface: one thread's event loop serves every request."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from relax_core.builtin.sglang.checkpoints import Checkpoint, TemporaryCheckpoint
from relax_core.builtin.sglang.delivery import Delivery
from relax_core.builtin.sglang.pool import Affinity, Pool
from relax_core.builtin.sglang.replies import Reply, UnknownWeights, common_sampling
from relax_core.builtin.sglang.server import Server
from relax_core.builtin.sglang.sources import Source
from relax_core.errors import UserError
from relax_core.interfaces.bridge import LanguageModel, read_model_config
from relax_core.interfaces.engine import Completion, Engine, Request
from relax_core.job import Job


class SglangEngine(Engine):
    def __init__(
        self, job: Job, max_length: int, path: str, sources: Callable[[str], Sequence[Source]], timeout: float
    ) -> None:
        """`path` is the checkpoint as servers find it. `sources` gets the label for servers that start from it."""
        self.job, self._max_length, self._timeout = job, max_length, timeout
        self._config = read_model_config(job.model_path)
        head_rows = (self._config.get("text_config") or self._config).get("vocab_size", 0)
        self._common = common_sampling(job.model.vocab_size, head_rows)
        self._versions: dict[str, int] = {}
        self._delivery: Delivery = Checkpoint(path)
        self._sampling: set[asyncio.Task[None]] = set()
        label = self._new_label(0)
        load = partial(self._load_unless_served, self._delivery, label)
        self.pool = Pool(sources(label), self._vet, load, timeout, job.config.run.timeout)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sglang", daemon=True)
        self._thread.start()
        try:
            self._wait(self.pool.start())
        except BaseException:
            self.close()
            raise

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        for request in requests:
            self._check(request)
        if self.pool.error:
            raise self.pool.error
        futures = [Future[Completion]() for _ in requests]
        for future in futures:
            future.set_running_or_notify_cancel()
        self._loop.call_soon_threadsafe(self._begin, list(zip(requests, futures, strict=True)))
        return futures

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._wait(self.pool.pause())
        try:
            yield
        finally:
            self._wait(self.pool.resume())

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        self.load_through_files(weights, version, None)

    def load_through_files(self, weights: Iterable[tuple[str, Tensor]], version: int, folder: str | None) -> None:
        copies = {name: weight.detach().to("cpu", copy=True) for name, weight in self.checked(weights)}
        self.publish(TemporaryCheckpoint(self._model, copies, folder), version)

    def checked(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """`weights`, if they are the model's and all of them. SGLang would report success either way."""
        missing = dict(self._model.network.named_parameters())
        for name, weight in weights:
            if (known := missing.pop(name, None)) is None or known.shape != weight.shape:
                raise ValueError(f"The engine's model has no weight {name} of shape {tuple(weight.shape)}.")
            yield name, weight
        if missing:
            raise ValueError(f"The update lacks {len(missing)} weights, such as {next(iter(missing))}.")

    def publish(self, delivery: Delivery, version: int) -> None:
        """While paused: after this, every server in the pool serves all of `delivery`."""
        label = self._new_label(version)
        previous, self._delivery = self._delivery, delivery
        try:
            self._wait(self.pool.update(lambda server: delivery.send(server, label)))
        finally:
            previous.discard()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._wait(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._delivery.discard()

    @cached_property
    def _model(self) -> LanguageModel:
        """For its names and shapes, and to write checkpoints. It stays on the CPU and never runs."""
        return self.job.load_model()

    def _check(self, request: Request) -> None:
        prompt, vocab_size = request.prompt, self.job.model.vocab_size
        if not (len(prompt) and 0 < request.max_tokens <= self._max_length - len(prompt)):
            raise ValueError(f"A request needs a prompt and a reply, of at most {self._max_length} tokens in all.")
        if prompt.min() < 0 or prompt.max() >= vocab_size:  # It would kill the server.
            raise ValueError(f"A prompt has an id outside the model's {vocab_size} tokens.")
        if request.top_p < 1 or request.media:
            raise ValueError("The engine sglang takes neither top-p nor media.")

    def _new_label(self, version: int) -> str:
        """A server's name for a version, which no other run and no other update has."""
        label = f"{version}-{secrets.token_hex(6)}"
        self._versions[label] = version
        return label

    def _wait(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _begin(self, asked: list[tuple[Request, Future[Completion]]]) -> None:
        groups: dict[bytes, Affinity] = {}
        for request, future in asked:
            affinity = groups.setdefault(request.prompt.tobytes(), Affinity())
            task = self._loop.create_task(self._sample(Reply(request), affinity, future))
            self._sampling.add(task)
            task.add_done_callback(self._sampling.discard)

    async def _sample(self, reply: Reply, affinity: Affinity, future: Future[Completion]) -> None:
        async def extend(server: Server) -> Completion | None:
            try:
                reply.extend(await server.generate(reply.body(self._common)), self._versions)
            except UnknownWeights as error:
                self.pool.drop(server, error)
                raise
            return reply.completion()

        try:
            while not (completion := await self.pool.run(extend, affinity)):
                pass
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(completion)

    async def _vet(self, server: Server) -> None:
        served = (await server.get("/model_info", self._timeout)).get("model_type")
        if served != self._config.get("model_type"):
            raise UserError(f"engine: {server.url} serves a {served} model, which model.path is not.")
        if (room := server.settings["max_req_len"]) < self._max_length:
            raise UserError(
                f"engine: {server.url} holds {room} tokens, but one prompt and reply may take {self._max_length}."
            )
        if server.settings.get("speculative_algorithm"):
            raise UserError(f"engine: {server.url} decodes speculatively, which ignores the seeds of requests.")

    async def _load_unless_served(self, delivery: Delivery, label: str, server: Server) -> None:
        if (await server.get("/model_info", self._timeout)).get("weight_version") != label:
            await delivery.send(server, label)

    async def _close(self) -> None:
        await self.pool.close()
        await asyncio.gather(*self._sampling)
