"""Rollout engines: token ids in, token ids and their log-probs out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from relax_core.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from relax_core.job import Job
    from relax_core.media import Attached


@dataclass(frozen=True)
class Request:
    """`seed`, below 2**63, decides the reply: it must not depend on what else is being sampled."""

    prompt: NDArray[np.int32]
    max_tokens: int
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    media: Attached = ()  # already expanded in the prompt, which ends with text
    conversation: Hashable = None  # requests that share one go to the same replica, for its prefix cache


@dataclass(frozen=True)
class Completion:
    """The sampled ids, with the stop token if there is one, and for each its log-prob and weight version.

    Log-probs are those of the distribution sampled from, after temperature and top-p.
    At temperature 0 the likeliest token is taken, and log-probs are those at temperature 1.

    With `job.replays_routing`, `experts` holds those that each token went to when it was first read, as
    [prompt + reply - 1, MoE layers, top_k]. Without them the trainer's routers choose.
    """

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    stop: Literal["stop", "length"]
    experts: NDArray[np.integer] | None = None


@dataclass(frozen=True)
class Query:
    """Asks for the log-probs of `ids[start:]`, where `start` is above 0, and of each candidate for the next token."""

    ids: NDArray[np.int32]
    start: int
    candidates: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scores:
    """At temperature 1."""

    logprobs: NDArray[np.float32]
    candidates: NDArray[np.float32]


class Service(ABC):
    """A model that works in the background. Every rank makes the same calls of these methods."""

    def offload(self) -> None:  # noqa: B027
        """Give up the device's memory. Requests wait until `onload`. Either may be called twice in a row."""

    def onload(self) -> None:  # noqa: B027
        """Take the memory again."""

    def census(self) -> tuple[int, int]:
        """How many replicas take requests now, and how many there should be. Any rank may ask at any time."""
        return 1, 1

    @abstractmethod
    def close(self) -> None:
        """Stop, fail the futures that are still open, and release all that it holds."""


class Scorer(Service):
    """Gives the checkpoint's log-probs of tokens that it is shown."""

    @abstractmethod
    def score(self, queries: Sequence[Query]) -> list[Future[Scores]]:
        """Queue the queries and return at once. Those of one call may share their prefixes."""


class Engine(Service):
    """Samples in the background. It starts with the checkpoint's weights, as version 0."""

    @abstractmethod
    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Queue the requests and return at once, even while paused. If the engine dies, the futures hold its error."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Within this block no weight is read. Unfinished replies go on after it."""

    @abstractmethod
    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        """While paused, replace every weight. An unknown or missing weight is an error that names it.

        With `share`, the engine may keep the tensors themselves, which the caller then changes only while paused.
        """


@dataclass
class EngineFactory(ABC):
    # Whether its engines honour `Request.media`.
    reads_media: ClassVar[bool] = False

    # The weight-sync strategy of a config that names none. `prepare` may choose another.
    default_sync = "colocated"

    def prepare(self, job: Job) -> None:  # noqa: B027
        """Before any weights load: raise UserError for what its engines cannot do in this job."""

    def check_length(self, max_length: int) -> None:  # noqa: B027
        """Once the data is read: raise UserError if its engines cannot hold a prompt and reply this long."""

    @abstractmethod
    def start(self, job: Job, max_length: int) -> Engine:
        """An engine for requests whose prompt and reply take at most `max_length` tokens."""

    def start_scorer(self, job: Job, max_length: int) -> Scorer:
        """A scorer for queries of at most `max_length` tokens."""
        raise UserError(f"{job.engine_key}.name: this engine cannot score tokens.")
