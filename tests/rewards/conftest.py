import sys
import textwrap
from contextlib import ExitStack, closing

import pytest

from relax_core.config import Config
from relax_core.config_parser import parse_options
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.registry import Registry
from relax_core.rewards.parts import RewardParts
from relax_core.rewards.scoring import Scoring


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def parts_for():
    """Loads a `reward` section and checks it against some rows."""
    registry = Registry()

    def load(section, *rows):
        config = parse_options(Config, {"model": {"path": "unused"}, "run": {"steps": 7}, "reward": section})
        return RewardParts(Job(config, registry), rows)

    return load


@pytest.fixture
def row():
    def make(label="1", prompt="Why?", **columns):
        record = {"prompt": prompt, "label": label, **columns}
        return Row(prompt, label, columns, record, columns.get("data_source", ""), "rows.jsonl, row 1")

    return make


@pytest.fixture
def replies():
    """One token for each byte, of at most 100, at step 3."""
    return lambda row, *texts: [Reply(row, text, list(text.encode()), len(text) == 100, 100, 3) for text in texts]


@pytest.fixture
def score(parts_for, replies):
    """What a single reward gives to some texts, in this process."""

    def run(section, row, *texts):
        parts = parts_for({"name": section} if isinstance(section, str) else section, row)
        (key,) = parts.of(row)
        return list(parts.rewards[key].score(replies(row, *texts)))

    return run


@pytest.fixture
def scoring(parts_for):
    """Starts real workers; by default, one."""
    with ExitStack() as stack:
        yield lambda section, *rows: stack.enter_context(closing(Scoring(parts_for({"workers": 1, **section}, *rows))))


@pytest.fixture
def function(tmp_path):
    """Writes a file, and returns the reward name of its function `f`."""

    def write(source, name="reward.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return f"{tmp_path / name}:f"

    return write
