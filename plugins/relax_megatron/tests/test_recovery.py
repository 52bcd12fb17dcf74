"""A run that loses a rank ends as the unbroken one does, bit for bit."""

import os
import signal
import subprocess
import sys
import time
from itertools import count

import psutil
import pytest
from relax_megatron.testing import on_ranks

from relax_core.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
COMMON = ["backend.name=megatron", "optim.lr=0.01", "optim.schedule=cosine", "checkpoint.every=1"]
SFT = "task.name=sft task.batch_size=7"


def train(*settings):
    assert main(["train", *settings]) == 0


def train_and_lose_a_rank(*settings):
    from relax_megatron.backend import MegatronBackend

    steps, finish_gradient = count(1), MegatronBackend.finish_gradient

    def die_in_step_3(backend, scale):
        if next(steps) == 3 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return finish_gradient(backend, scale)

    MegatronBackend.finish_gradient = die_in_step_3
    train(*settings)


@pytest.mark.parametrize(
    ("task", "kind", "ranks", "settings"),
    [
        ("rl", "qwen3_moe", 2, "backend.tp=2 backend.ep=2"),
        pytest.param("sft", "llama", 8, f"{SFT} backend.cp=2 backend.pp=2", marks=pytest.mark.long),
        pytest.param("sft", "qwen3", 8, f"{SFT} backend.cp=2 model.dtype=bfloat16", marks=pytest.mark.long),
        pytest.param("sft", "qwen3_moe", 8, f"{SFT} backend.cp=2 backend.tp=2 backend.ep=2", marks=pytest.mark.long),
        pytest.param("rl", "llama", 8, "backend.tp=2 backend.pp=2 estimator.name=gae", marks=pytest.mark.long),
    ],
)
def test_a_run_with_a_killed_rank_equals_the_unbroken_one(
    tiny, settings_of, tmp_path, capfd, task, kind, ranks, settings
):
    settings = [*settings_of(task, tiny(kind)), *COMMON, "run.steps=4", *settings.split()]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    on_ranks(ranks, train, *settings, f"run.dir={unbroken}")
    with pytest.raises(pytest.fail.Exception):
        on_ranks(ranks, train_and_lose_a_rank, *settings, f"run.dir={broken}")
    on_ranks(ranks, train, *settings, f"run.dir={broken}")
    assert "Resuming after step" in "".join(capfd.readouterr())
    assert main(["compare", str(broken), str(unbroken)]) == 0


@pytest.mark.long
def test_the_launcher_replaces_a_killed_rank(tiny, settings_of, tmp_path):
    settings = [*settings_of("sft", tiny()), *COMMON, *SFT.split(), "run.steps=30", "backend.pp=2"]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    on_ranks(2, train, *settings, f"run.dir={unbroken}")
    command = [sys.executable, "-m", "relax_core", "train", *settings, "run.ranks=2", f"run.dir={broken}"]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        while launcher.poll() is None and not any((broken / "checkpoints").glob("step-*")):
            time.sleep(0.02)
        ranks = psutil.Process(launcher.pid).children()
        next(child for child in ranks if child.environ().get("RANK") == "1").kill()
        printed = launcher.communicate(timeout=400)[0]
    finally:
        launcher.kill()
    assert launcher.returncode == 0 and "Resuming after step" in printed, printed
    assert main(["compare", str(broken), str(unbroken)]) == 0
