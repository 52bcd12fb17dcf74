"""The pool behind the engine's and the scorer's interface."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from relax_core.builtin.sglang.calls import Calls
from relax_core.builtin.sglang.delivery import Delivery, Parcel, Weights
from relax_core.builtin.sglang.folders import Folders
from relax_core.builtin.sglang.layout import Layout
from relax_core.builtin.sglang.replies import cuts_nucleus
from relax_core.builtin.sglang.steward import SglangSteward
from relax_core.errors import RunError
from relax_core.interfaces.engine import Completion, Engine, Query, Request, Scorer, Scores
from relax_core.job import Job
from relax_core.media import keyed
from relax_core.serving.fleet import Fleet
from relax_core.serving.pool import Crew, Pool
from relax_core.serving.router import Affinity, Step
from relax_core.serving.server import Refusal

CALL_SIZE = 32  # requests in one HTTP call, which is answered when all have finished
KEPT_CONVERSATIONS = 2**16

MakeDelivery = Callable[["SglangEngine"], Delivery]


class SglangEngine(Engine, Scorer):
    def __init__(self, job: Job, max_length: int, steward: SglangSteward, fleet: Fleet, resources: ExitStack) -> None:
        """`resources` close with it."""
        self.job, self.layout, self.fleet = job, Layout(job), fleet
        self._max_length, self._steward, self._resources = max_length, steward, resources
        self._router, self._background = fleet.router, fleet.background
        self._calls = Calls(job, fleet.router, steward)
        self._conversation = lru_cache(KEPT_CONVERSATIONS)(lambda _: Affinity())
        self._made_by: MakeDelivery | None = None
        self._is_offloaded = self._lost_all = False

    @property
    def serves_base(self) -> bool:
        return self._steward.delivery is self._steward.base

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        futures = self._promise(requests, Future[Completion])
        groups: dict[Hashable, dict[Hashable, list[tuple[Request, Future[Completion]]]]] = {}
        for request, future in zip(requests, futures, strict=True):
            prompt = keyed(request.prompt, request.media).tobytes()
            calls = groups.setdefault((prompt, request.conversation), {})
            if (kind := (request.max_tokens, cuts_nucleus(request))) not in calls:
                if not (len(request.prompt) and 0 < request.max_tokens <= self._max_length - len(request.prompt)):
                    raise ValueError(f"A request needs a prompt and a reply, of at most {self._max_length} tokens.")
                self._check_ids(request.prompt)
            calls.setdefault(kind, []).append((request, future))
        for calls in groups.values():
            conversation = next(iter(calls.values()))[0][0].conversation
            affinity = Affinity() if conversation is None else self._conversation(conversation)
            self._background.spawn(
                *(self._calls.sample(part, affinity) for call in calls.values() for part in _parts(call))
            )
        return futures

    def score(self, queries: Sequence[Query]) -> list[Future[Scores]]:
        for query in queries:
            if not 0 < query.start <= len(query.ids) <= self._max_length:
                raise ValueError(f"A query needs a start above 0, and at most {self._max_length} tokens.")
            self._check_ids(np.append(query.ids, np.array(query.candidates, np.int32)))
        futures = self._promise(queries, Future[Scores])
        self._background.spawn(
            *(self._calls.score(part, Affinity()) for part in _parts(list(zip(queries, futures, strict=True))))
        )
        return futures

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Servers have weights of their own, so their open requests go on until an update is ready."""
        self._background.call(self._router.hold)
        try:
            yield
        finally:
            self._background.call(self._router.release)

    def load_weights(self, weights: Weights, version: int, *, share: bool = False) -> None:
        self.publish(_temporary_folders, weights, version)

    def publish(self, make: MakeDelivery, weights: Weights, version: int) -> None:
        """While paused: after this, each server serves all of the version, or is out of the pool."""
        steward, weights = self._steward, iter(weights)
        with self.fleet.claimed() as crew:
            if make != self._made_by:
                previous, steward.delivery, self._made_by = steward.delivery, make(self), make
                previous.close()
            steward.version = version
            try:
                parcels = steward.delivery.pack(weights)
                if crew:
                    self._swap(crew, parcels)
            except Exception as error:
                self._background.call(partial(self._router.end, error))  # The kept version may be half overwritten.
                raise
            finally:
                deque(weights, 0)  # Ranks gather each weight together.

    def offload(self) -> None:
        if not self._is_offloaded:
            self._is_offloaded = True
            self._background.call(self._router.hold)
            self.job.ranks.gather([])  # A rank that still samples may need a server rebuilt.
            self.fleet.lead(Pool.freeze)
            self._on_each(self._steward.release)

    def onload(self) -> None:
        if self._is_offloaded:
            self._is_offloaded = False
            self._on_each(self._steward.regain)
            if pool := self.fleet.pool:
                self._background.call(pool.thaw)
            self._background.call(self._router.release)

    def census(self) -> tuple[int, int]:
        return self.fleet.census()

    def close(self) -> None:
        self._resources.close()

    def _promise[T](self, items: Sequence[object], make: Callable[[], Future[T]]) -> list[Future[T]]:
        if self._router.error:
            raise self._router.error
        futures = [make() for _ in items]
        for future in futures:
            future.set_running_or_notify_cancel()
        return futures

    def _check_ids(self, ids: NDArray[np.int32]) -> None:
        if ids.min() < 0 or ids.max() >= self.job.model.vocab_size:  # It would kill the server.
            raise ValueError(f"A prompt has an id outside the model's {self.job.model.vocab_size} tokens.")

    def _swap(self, crew: Crew, parcels: Iterable[Parcel]) -> None:
        """Each parcel is made while the one before it travels."""
        travelling: Future[object] | None = None
        for parcel in parcels:
            (travelling or self._background.start(crew.each(self._steward.halt))).result()
            travelling = self._background.start(parcel(crew))
        assert travelling
        travelling.result()
        self._background.wait(crew.each(self._steward.commit))
        lost_all = bool(crew.failures and not crew.servers)
        # A server crashes on some weights that it cannot load. Rebuilding it at every step would hide that.
        if lost_all and (self._lost_all or all(isinstance(failure, Refusal) for failure in crew.failures)):
            raise RunError(f"No SGLang server takes the new weights. {crew.failures[0]}")
        self._lost_all = lost_all

    def _on_each(self, step: Step) -> None:
        with self.fleet.claimed() as crew:
            if crew:
                self._background.wait(crew.each(step))


def _temporary_folders(engine: SglangEngine) -> Delivery:
    return Folders(engine.layout, None)


def _parts[T](items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + CALL_SIZE] for start in range(0, len(items), CALL_SIZE))
