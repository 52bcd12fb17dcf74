import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from relax_core.cli import main

# Waits in the step that a file names, so that a test can act at a known point of a run. A row's label is its step.
GATED_REWARD = """
import time
from pathlib import Path

def share(response_ids, label):
    here, step = Path(__file__).parent, label
    while (here / f"hold-{step}").exists():
        (here / f"reached-{step}").touch()
        time.sleep(0.02)
    if (here / f"fail-{step}").exists():
        raise RuntimeError("told to fail")
    return sum(token % 2 for token in response_ids) / len(response_ids)
"""


@pytest.fixture
def rl(run_settings, tmp_path):
    (tmp_path / "gated.py").write_text(GATED_REWARD)
    rows = [{"prompt": f"What is {number}?", "label": number // 4 + 1} for number in range(20)]
    (tmp_path / "steps.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    gated = [f"reward.name={tmp_path}/gated.py:share", f"data.path={tmp_path}/steps.jsonl", "data.order=file"]
    return [*run_settings, *gated, "run.steps=5", "run.deterministic=true"]


@pytest.fixture
def sft(tiny, tmp_path):
    rows = [{"prompt": f"{a} plus {b}?", "completion": str(a + b)} for a in range(4) for b in range(4)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = [f"model.path={tiny()}", "model.dtype=float32", "model.compile=false", "run.deterministic=true"]
    task = ["task.name=sft", "task.batch_size=3", "task.workers=0", f"data.path={tmp_path}/pairs.jsonl"]
    return [*model, *task, "optim.lr=0.01", "run.steps=4", "checkpoint.every=1", f"run.dir={tmp_path}/run"]


@pytest.fixture
def relax(capfd):
    """Runs a command in this process, checks its exit code, and returns all that it printed."""

    def run(*arguments, code=0):
        capfd.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = "".join(capfd.readouterr())
        assert returned == code, printed
        return printed

    return run


class Running:
    """`relax train` in a process of its own."""

    def __init__(self, settings, log, launcher=()):
        self._log = log
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with log.open("w") as output:
            command = [sys.executable, *launcher, "-m", "relax_core", "train", *settings]
            self.process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)

    @property
    def printed(self):
        return self._log.read_text()

    def until(self, condition):
        for _ in range(6000):
            if condition():
                return
            assert self.process.poll() is None, self.printed
            time.sleep(0.05)
        pytest.fail(self.printed)

    def rank(self, number):
        return next(child for child in self.process.children() if child.environ().get("RANK") == str(number))

    def ends_with(self, code):
        assert self.process.wait(300) == code, self.printed
        return self.printed


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*settings, launcher=()):
        started.append(Running(settings, tmp_path / f"log-{len(started)}", launcher))
        return started[-1]

    yield run
    for running in started:
        with suppress(psutil.NoSuchProcess):
            running.process.send_signal(signal.SIGKILL)
