"""Plays episodes against an engine that says what it is told to, to test an environment without a model."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from relax_core.data.rows import Row
from relax_core.interfaces.agent import Episode, Order, Player
from relax_core.interfaces.engine import Completion, Engine, Request
from relax_core.job import Job
from relax_core.testing.tiny import tiny_job

# From a prompt's text to the reply's text or ids, without the token that ends it.
Script = Callable[[str], str | Sequence[int]]


class ScriptedEngine(Engine):
    """Its log-probs and experts are arbitrary, but differ from request to request."""

    def __init__(self, job: Job, script: Script) -> None:
        self._job, self._script = job, script
        self.log: list[tuple[Request, Completion]] = []

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        futures: list[Future[Completion]] = [Future() for _ in requests]
        for request, future in zip(requests, futures, strict=True):
            self.log.append((request, self._complete(request)))
            future.set_result(self.log[-1][1])
        return futures

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def load_weights(self, weights: Iterable[tuple[str, Any]], version: int, *, share: bool = False) -> None:
        pass

    def close(self) -> None:
        pass

    def _complete(self, request: Request) -> Completion:
        tokenizer, dialect = self._job.model.tokenizer, self._job.dialect
        said = self._script(tokenizer.decode(request.prompt.tolist()))
        ids = [*(tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said)]
        if dialect and not request.stop_ids.intersection(ids[-1:]):
            ids.append(dialect.closing_ids(tokenizer)[0])
        count, random = min(len(ids), request.max_tokens), np.random.default_rng(request.seed)
        shape = (len(request.prompt) + count - 1, 2, 2)
        return Completion(
            np.array(ids[:count], np.int32),
            -random.random(count, np.float32),
            np.full(count, len(self.log), np.int32),
            "stop" if count == len(ids) else "length",
            random.integers(0, 8, shape, np.uint8) if self._job.replays_routing else None,
        )


class Stage:
    def __init__(self, job: Job, engine: ScriptedEngine, player: Player, rows: Sequence[Row]) -> None:
        self.job, self.engine, self.player, self._rows = job, engine, player, rows

    def start(self, members: int = 1) -> list[Future[Episode]]:
        keys = [(visit, member) for visit in range(len(self._rows)) for member in range(members)]
        seeds = (zlib.crc32(repr(key).encode()) for key in keys)
        return self.player.play([Order(self._rows[key[0]], *key, next(seeds), 1.0, 1.0, True) for key in keys])

    def play(self, members: int = 1) -> list[Episode]:
        return [future.result() for future in self.start(members)]


@contextmanager
def staged(model: Path, settings: Sequence[str], script: Script, rows: Sequence[Row]) -> Iterator[Stage]:
    """`model` needs only its config and tokenizer."""
    job = tiny_job(model, settings)
    agent = job.component("agent", "conversation")
    agent.prepare(job, rows)
    engine = ScriptedEngine(job, script)
    with closing(agent.start(job, engine)) as player:
        yield Stage(job, engine, player, rows)
