"""Samples a group of replies to each prompt, and has each group scored as soon as it is complete."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import numpy as np

from relax_core.builtin.rl.teachers import Teachers
from relax_core.data.prompts import Prompt
from relax_core.interfaces.agent import Episode
from relax_core.interfaces.engine import Completion, Engine, Request
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.rewards.scoring import Scoring
from relax_core.samples import Sample
from relax_core.trajectory import Trajectory, Verdict, share_history

TRAINING_STREAM, EVALUATION_STREAM = 0, 1


@dataclass(frozen=True)
class Sampling:
    stream: int  # keeps the randomness of training and evaluation apart
    replies: int
    temperature: float
    top_p: float


@dataclass(frozen=True)
class Group:
    visit: int
    prompt: Prompt
    trajectories: list[Trajectory]
    texts: list[str]
    extras: Sequence[dict[str, Any]] = ()  # what each episode adds to its record

    @property
    def scored(self) -> list[Trajectory]:
        return [trajectory for trajectory in self.trajectories if trajectory.verdict.reward is not None]

    def record(self) -> dict[str, Any]:
        row = self.prompt.row
        replies = [
            {
                "text": text,
                "ids": trajectory.completion.ids.tolist(),
                "stop": trajectory.completion.stop,
                "versions": np.unique(trajectory.completion.versions).tolist(),
                **trajectory.verdict.record(),
            }
            for trajectory, text in zip(self.trajectories, self.texts, strict=True)
        ]
        for reply, extra in zip(replies, self.extras, strict=False):
            reply |= extra
        about = {"group": self.visit, "row": row.place, "source": row.source, "prompt": _without_bytes(row.prompt)}
        return about | {"label": row.label, "replies": replies}


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_bytes(item) for item in value]
    return f"<{len(value)} bytes>" if isinstance(value, bytes) else value


Key = tuple[int, int]  # visit and member
Completions = dict[Key, Completion | Episode]
# The members' futures, and what starts to score the finished members of a visit.
Started = tuple[list[Future[Any]], Callable[[int, list[Future[Any]]], Callable[[], Group]]]


class Arrivals(Iterator[Group]):
    """The groups of one submission, scored, in the order in which they finish."""

    def __init__(self, groups: int) -> None:
        self.replies: dict[Key, Future[Completion | Episode]] = {}
        self._left = groups
        self._finished: SimpleQueue[Future[Callable[[], Group]]] = SimpleQueue()
        self._places: dict[int, int] = {}

    def __next__(self) -> Group:
        if not self._left:
            raise StopIteration
        self._left -= 1
        return self._finished.get().result()()

    def add(self, visit: int, scored: Future[Callable[[], Group]]) -> None:
        self._places[visit] = len(self._places)
        self._finished.put(scored)

    def completions(self) -> Completions:
        """The replies that are finished so far, in their groups' order."""
        done = [key for key, future in self.replies.items() if future.done()]
        places = dict(self._places)
        return {
            key: self.replies[key].result() for key in sorted(done, key=lambda key: places.get(key[0], len(places)))
        }


class GroupSampler:
    def __init__(self, job: Job, engine: Engine, scoring: Scoring, teachers: Teachers) -> None:
        self._job, self._engine, self._scoring, self._teachers = job, engine, scoring, teachers
        self._in_flight: list[Future[Completion]] = []
        # Keeps decoding to text off the engine's thread.
        self._dispatcher = ThreadPoolExecutor(1, "scoring")

    def submit(
        self, visits: Sequence[tuple[int, Prompt]], sampling: Sampling, step: int, known: Completions | None = None
    ) -> Arrivals:
        """Start sampling now. Replies in `known` are not sampled again, and finish in its order."""
        arrivals, known = Arrivals(len(visits)), known or {}

        def on_reply(visit: int, done: Iterator[int], score: Callable[[], Callable[[], Group]], _: object) -> None:
            if next(done) == sampling.replies:
                arrivals.add(visit, self._dispatcher.submit(score))

        prompts = dict(visits)
        keys = [(visit, member) for visit in prompts for member in range(sampling.replies)]
        wanted = [key for key in keys if key not in known]
        with ExitStack() as stack:
            if self._job.deterministic:
                stack.enter_context(self.engine_paused())
            futures, score = self._start(prompts, wanted, sampling, step)
            arrivals.replies = {key: Future() for key in keys} | dict(zip(wanted, futures, strict=True))
            for visit in prompts:
                members = [arrivals.replies[visit, member] for member in range(sampling.replies)]
                callback = partial(on_reply, visit, count(1), partial(score, visit, members))
                for future in members:
                    future.add_done_callback(callback)
            for key, completion in known.items():
                if key in arrivals.replies:
                    arrivals.replies[key].set_result(completion)
        self._in_flight = [future for future in self._in_flight if not future.done()] + futures
        return arrivals

    @contextmanager
    def engine_paused(self) -> Iterator[None]:
        """A deterministic run lets the engine finish first, so that timing cannot decide what it batches or reads."""
        if self._job.deterministic:
            wait(self._in_flight)
        with self._engine.paused():
            yield

    def close(self) -> None:
        self._engine.close()
        self._dispatcher.shutdown(cancel_futures=True)

    def _start(self, prompts: dict[int, Prompt], keys: Sequence[Key], sampling: Sampling, step: int) -> Started:
        starts = {visit: prompt.expanded(self._job.model.media) for visit, prompt in prompts.items()}
        futures = self._engine.submit([self._request(starts[k[0]], self._seed(k, sampling), sampling) for k in keys])
        return futures, lambda visit, members: self._score(visit, prompts[visit], starts[visit], members, step)

    def _seed(self, key: Key, sampling: Sampling) -> int:
        sequence = np.random.SeedSequence(self._job.config.run.seed, spawn_key=(sampling.stream, *key))
        return int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def _request(self, start: Sample, seed: int, sampling: Sampling) -> Request:
        max_tokens, stop_ids = self._job.config.rollout.max_tokens, self._job.stop_ids
        return Request(start.ids, max_tokens, seed, sampling.temperature, sampling.top_p, stop_ids, start.media)

    def _score(
        self, visit: int, prompt: Prompt, start: Sample, members: list[Future[Completion]], step: int
    ) -> Callable[[], Group]:
        completions = [future.result() for future in members]
        replies = [self._reply(prompt, completion, step) for completion in completions]
        verdicts = self._scoring.submit(replies)
        trajectories = [Trajectory.of(visit, member, start, done, Verdict()) for member, done in enumerate(completions)]
        teach = self._teachers.submit(prompt.row, trajectories)

        def group() -> Group:
            for trajectory, verdict in zip(trajectories, verdicts(), strict=True):
                trajectory.verdict = verdict
            teach()
            share_history(trajectories)
            return Group(visit, prompt, trajectories, [reply.text for reply in replies])

        return group

    def _reply(self, prompt: Prompt, completion: Completion, step: int) -> Reply:
        ids, truncated = completion.ids.tolist(), completion.stop == "length"
        text = self._job.model.tokenizer.decode(ids if truncated else ids[:-1], skip_special_tokens=True)
        return Reply(prompt.row, text, ids, truncated, self._job.config.rollout.max_tokens, step)
