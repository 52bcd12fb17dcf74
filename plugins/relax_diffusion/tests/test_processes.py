"""Several ranks, and sampling in workers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import psutil
import pytest

from relax_core import RunError
from relax_core.cli import main

ASYNC_NFT = ["task.name=nft", "task.trained_steps=2", "task.ema_ramp=0.2", "rollout.staleness=1", "model.lora.rank=4"]
EXAMPLE = Path(__file__).parents[3] / "examples" / "diffusion"


def relax(*arguments):
    command = [sys.executable, "-m", "relax_core", "train", *map(str, arguments)]
    return psutil.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("krea2", [*ASYNC_NFT, "engine.name=image_workers"]),
        pytest.param("krea2", [*ASYNC_NFT, "model.lora.rank=0", "task.guidance=2"], marks=pytest.mark.long),
        pytest.param("qwen_image", ["task.kl_coef=0.1", "optim.minibatches=3"], marks=pytest.mark.long),
    ],
)
def test_two_ranks_with_uneven_shares_train_as_one(checkpoint, settings, train, tmp_path, family, overrides):
    overrides = [*overrides, f"model.path={checkpoint(family)}", "eval.holdout=1", "optim.lr=0.001"]
    alone = train(*overrides, "engine.name=image_embedded")
    assert relax(*settings, *overrides, "run.ranks=2").wait(200) == 0
    for name in ("metrics.jsonl", "eval.jsonl"):
        for found, expected in zip(lines(tmp_path / "run" / name), alone.lines(name), strict=True):
            untimed = {key: value for key, value in expected.items() if not key.startswith("time/")}
            assert {key: found[key] for key in untimed} == pytest.approx(untimed, rel=0.02, abs=1e-5)


@pytest.mark.long
def test_a_worker_takes_all_weights_answers_only_its_run_and_is_missed_when_it_dies(job_of, train):
    expected, job = train().series("reward/mean"), job_of("engine.name=image_workers")
    trainer = job.task.prepare(job)
    with trainer.started():
        assert [trainer.step(step).metrics["reward/mean"] for step in (1, 2)] == expected[:2]
        ((url, _),) = trainer._sampler.engine._processes.items()
        assert httpx2.post(f"{url}/weights", trust_env=False).status_code == 401
        children = psutil.Process().children(recursive=True)
        [child for child in children if "relax_diffusion.worker" in child.cmdline()][-1].kill()
        with pytest.raises(RunError, match="An image server failed"):
            trainer.step(3)


@pytest.mark.long
def test_the_examples_raise_a_held_out_reward(family, tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "run.py", family, tmp_path], check=True, timeout=600)
    first, *_, last = lines(tmp_path / "rl" / "eval.jsonl")
    assert last["reward/ocr"] > first["reward/ocr"] + 0.2
    assert len(list(tmp_path.glob("rl/rollouts/eval-*.png"))) > 1


@pytest.mark.long
def test_async_nft_on_two_ranks_and_two_workers_repeats_exactly_also_after_a_kill(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "run.py", "krea2", tmp_path, "run.steps=1"], check=True, timeout=600)
    shape = ["run.steps=4", "run.ranks=2", "engine.name=image_workers", "engine.workers=2", "rollout.staleness=1"]
    settings = [tmp_path / "rl" / "config.yaml", *shape, "checkpoint.every=1", "task.ema_ramp=0.2"]
    whole, again, killed = (tmp_path / name for name in ("whole", "again", "killed"))

    run = relax(*settings, f"run.dir={killed}")
    while not (killed / "checkpoints" / "step-000002").exists():
        assert run.poll() is None
        time.sleep(0.01)
    children = run.children(recursive=True)
    run.kill()
    run.wait()
    psutil.wait_procs(children, timeout=20)
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert len(lines(killed / "metrics.jsonl")) < 4

    for folder in (whole, again, killed):
        assert relax(*settings, f"run.dir={folder}").wait(300) == 0
        assert main(["compare", str(whole), str(folder)]) == 0
    metrics = lines(whole / "metrics.jsonl")
    assert all(line["reward/std"] > 0.1 and line["grad_norm"] for line in metrics)
    assert len({line["reward/mean"] for line in metrics}) > 2
    assert [line["staleness/max"] for line in metrics] == [0, 1, 1, 1]
