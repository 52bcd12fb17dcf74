import json
import os
import textwrap
from contextlib import ExitStack
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
from relax_agents.testing import staged

from relax_core.cli import main
from relax_core.data.rows import Row
from relax_core.testing.runs import Run
from relax_core.testing.templates import published_template
from relax_core.testing.tiny import write_tiny_model

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    def write(kind="llama", **settings):
        return write_tiny_model(tmp_path_factory.mktemp(kind), kind, max_position_embeddings=8192, **settings)

    return cache(write)


@pytest.fixture(scope="session")
def published():
    return published_template


@pytest.fixture
def source(tmp_path):
    """Writes a Python file."""
    numbers = count()

    def write(text):
        (path := tmp_path / f"code{next(numbers)}.py").write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def stage(tiny):
    """A player on a scripted engine. A list as the script gives a reply for each turn."""
    with ExitStack() as stack:

        def start(script, *settings, rows=None, model=None):
            replies = script if callable(script) else lambda prompt: script[prompt.count("<|im_start|>assistant") - 1]
            rows = rows or [Row("Go.", place="rows.jsonl, row 1")]
            return stack.enter_context(staged(model or tiny(), settings, replies, rows))

        yield start


@pytest.fixture
def assert_faithful():
    """Each reply of the engine is trained once, after exactly the tokens that it was sampled after."""

    def check(episode, log):
        assert episode.error is None
        spans = []
        for sample in episode.samples:
            edges = np.flatnonzero(np.diff(sample.trained, prepend=False, append=False)).reshape(-1, 2)
            logp = np.split(sample.signals["sampler_logp"], np.cumsum(edges[:, 1] - edges[:, 0])[:-1])
            for (start, end), values in zip(edges, logp, strict=True):
                spans.append([sample.ids[:start].tolist(), sample.ids[start:end].tolist(), values.tolist()])
        sampled = [[request.prompt.tolist(), done.ids.tolist(), done.logprobs.tolist()] for request, done in log]
        assert sorted(spans) == sorted(sampled)
        assert episode.completion.ids.tolist() == [token for _, ids, _ in spans for token in ids]
        assert episode.completion.versions.tolist() == [v for s in spans for v in log[sampled.index(s)][1].versions]

    return check


@pytest.fixture
def run_settings(tiny, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(8)))
    return [
        f"model.path={tiny()}",
        "model.dtype=float32",
        "model.compile=false",
        f"data.path={tmp_path}/rows.jsonl",
        "agent.max_context=512",
        "reward.workers=1",
        "rollout.prompts_per_step=2",
        "rollout.group_size=3",
        "rollout.max_tokens=5",
        "optim.lr=0.01",
        "run.steps=2",
        f"run.dir={tmp_path}/run",
    ]


@pytest.fixture
def train(run_settings, tmp_path):
    numbers = count()

    def run(*overrides, folder=None):
        folder = folder or tmp_path / f"run-{next(numbers)}"
        assert main(["train", *run_settings, f"run.dir={folder}", *overrides]) == 0
        return Run(folder)

    return run


@pytest.fixture
def driven(stage, monkeypatch):
    """Plays one episode in which `agent(session)` is the environment. It may be async, or run on a thread."""
    import asyncio
    import inspect

    from relax_agents.environments import Outcome
    from relax_agents.environments.command import Command

    def play(agent, script, *settings, members=1, prepare=lambda stage: None, **options):
        failures = []

        async def instead(self, session):
            try:
                is_async = inspect.iscoroutinefunction(agent)
                return await (agent(session) if is_async else asyncio.to_thread(agent, session)) or Outcome(1.0)
            except (Exception, pytest.fail.Exception) as error:
                failures.append(error)
                return Outcome()

        monkeypatch.setattr(Command, "play", instead)
        started = stage(script, "agent.environments.command.run=[sh]", *settings, **options)
        prepare(started)
        episodes = started.play(members)
        if failures:
            raise failures[0]
        return episodes[0] if members == 1 else episodes, started

    return play
