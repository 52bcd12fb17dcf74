"""RL against a real SGLang server."""

import json
import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from shlex import quote

import pytest
import torch
from relax_megatron.testing import on_ranks

from relax_core.testing.tiny import tiny_job

ROOT = Path(__file__).parents[3]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
needs_sglang = pytest.mark.skipif(
    not (ROOT / ".sglang" / "installed.txt").exists(), reason="run scripts/install-sglang"
)
COMMAND = quote(str(ROOT / "scripts" / "sglang-cpu"))


def train(*settings):
    common = ["backend.name=megatron", "engine.name=sglang", "run.steps=3", "optim.lr=0.01"]
    subprocess.run([sys.executable, "-m", "relax_core", "train", *common, *settings], check=True, timeout=600)


def assert_agrees(run):
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert len(steps) == 3
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4 for step in steps), steps


def test_a_tensors_pickle_names_nothing_of_megatrons():
    def run():
        assert b"megatron" not in pickle.dumps(torch.ones(1))

    on_ranks(1, run)


@pytest.mark.long
@needs_sglang
def test_the_server_agrees_with_the_trainer_after_each_kind_of_sync(tiny, settings_of, tmp_path, monkeypatch):
    job, lora = tiny_job(tiny("qwen3")), "--enable-lora --max-lora-rank 2 --lora-backend torch_native"
    options = {"command": COMMAND, "args": f"{lora} --lora-target-modules all"}
    with closing(job.build("engine", "sglang", options, key="engine").start(job, 64)) as engine:
        (server,) = engine.fleet.pool.servers
        server.loading_weights = True  # Its own pool would reject another run's weights.
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", server.key)
        for sync, ranks, settings in [
            ("files", 2, "backend.pp=2"),
            ("shared", 2, "backend.tp=2 engine.colocated=true"),
            ("broadcast", 1, ""),
            ("delta", 2, "backend.cp=2"),
            ("adapter", 2, "backend.tp=2 model.lora.rank=2"),
        ]:
            common = [*settings_of("rl", tiny("qwen3")), f"engine.urls=[{server.url}]", f"run.dir={tmp_path / sync}"]
            train(*common, f"weight_sync.name={sync}", f"run.ranks={ranks}", *settings.split())
            assert_agrees(tmp_path / sync)


@pytest.mark.long
@needs_sglang
def test_split_experts_replay_the_servers_choices(tiny, settings_of, tmp_path):
    settings = [*settings_of("rl", tiny("qwen3_moe")), f"engine.command={COMMAND}", f"run.dir={tmp_path}/run"]
    train(*settings, "run.ranks=2", "backend.cp=2", "backend.ep=2")
    assert_agrees(tmp_path / "run")
