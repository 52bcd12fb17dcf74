import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch

from relax_core.cli import main
from relax_core.testing.runs import Run
from relax_core.testing.tiny import write_tiny_model

# The tests run side by side, and their models are too small to gain from more threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Read when the kernels are defined, so it must be set before any test imports them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint. Tests must not change it."""
    return cache(lambda kind="llama", **settings: write_tiny_model(tmp_path_factory.mktemp(kind), kind, **settings))


@pytest.fixture
def public_file():
    """A sample of a public dataset, from the folder that RELAX_DATA names. Without it the test is skipped."""

    def find(name):
        path = Path(os.environ.get("RELAX_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
        return path if path.exists() else pytest.skip(f"RELAX_DATA does not name a folder with {name}")

    return find


@pytest.fixture
def run_settings(tiny, tmp_path):
    """Overrides for a short run whose reward is the share of odd tokens in a reply."""
    rows = [{"prompt": f"{a} plus {b}?", "label": a + b} for a in range(6) for b in range(6)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "odd.py").write_text(
        "def share(response_ids):\n    return sum(token % 2 for token in response_ids) / len(response_ids)\n"
    )
    return [
        f"model.path={tiny()}",
        "model.dtype=float32",
        "model.compile=false",
        f"data.path={tmp_path}/rows.jsonl",
        f"reward.name={tmp_path}/odd.py:share",
        "reward.workers=1",
        "rollout.prompts_per_step=4",
        "rollout.group_size=4",
        "rollout.max_tokens=6",
        "optim.lr=0.01",
        "run.steps=3",
        f"run.dir={tmp_path}/run",
    ]


@pytest.fixture
def train(run_settings, tmp_path):
    """Runs `relax train` into a new folder each time. With `ranks`, under torchrun."""
    import subprocess
    import sys

    folders = (tmp_path / f"run-{number}" for number in range(100))

    def run(*overrides, ranks=1):
        folder = next(folders)
        arguments = ["train", *run_settings, f"run.dir={folder}", *overrides]
        if ranks == 1:
            assert main(arguments) == 0
        else:
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command = [*launcher, f"--nproc-per-node={ranks}", "-m", "relax_core", *arguments]
            subprocess.run(command, check=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        return Run(folder)

    return run
