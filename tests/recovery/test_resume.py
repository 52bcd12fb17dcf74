"""A run that is taken up again ends like one that was never broken."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from relax_core.builtin.supervised.survey import START_BYTES
from relax_core.checkpoints import saver


@pytest.mark.parametrize(
    "settings",
    [
        ["estimator.name=gae", "optim.minibatches=2", "loss.kl_coef=0.1", "eval.holdout=3", "eval.every=2"],
        ["rollout.staleness=2", "rollout.overlap=true", "rollout.max_tokens=90", "model.dtype=bfloat16"],
        ["rollout.staleness=1", "filter.name=dynamic", "rollout.max_tokens=1", "model.lora.rank=4", "loss.kl_coef=1"],
    ],
    ids=["critic and reference", "full buffer", "filtered lora"],
)
def test_rl_resumes_bit_for_bit(relax, rl, settings, tmp_path):
    command = ["train", *rl, *settings, "optim.schedule=cosine", "data.order=shuffled", "checkpoint.every=2"]
    relax(*command, "checkpoint.keep=3", f"run.dir={tmp_path}/unbroken")
    later = shutil.ignore_patterns("model", "step-000004", "step-000005")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=later)
    assert "Resuming after step 2" in relax(*command)
    relax("compare", tmp_path / "run", tmp_path / "unbroken")


def test_a_run_that_is_not_deterministic_trains_each_prompt_once(relax, rl, tmp_path):
    command = ["train", *rl, "rollout.staleness=2", "run.deterministic=false", "checkpoint.every=1"]
    (tmp_path / "fail-3").touch()
    relax(*command, code=1)
    (tmp_path / "fail-3").unlink()
    relax(*command)
    files = sorted((tmp_path / "run" / "rollouts").iterdir())
    assert [json.loads(line)["group"] for file in files for line in file.open()] == list(range(20))


@pytest.mark.parametrize(
    "change", ["data.system_prompt=Guess.", "rollout.temperature=0.3", "rollout.prompts_per_step=3"]
)
def test_buffered_replies_follow_an_accepted_change(relax, rl, change, tmp_path):
    # The weights stand still, so any gap between sampler and trainer comes from a reply to another request.
    command = ["train", *rl, "rollout.staleness=2", "optim.lr=0", "checkpoint.every=1"]
    (tmp_path / "fail-2").touch()
    relax(*command, code=1)
    (tmp_path / "fail-2").unlink()
    assert "Resuming after step 1" in relax(*command, change, f"checkpoint.accept=[{change.partition('=')[0]}]")
    assert max(json.loads(line)["logprob_gap"] for line in (tmp_path / "run" / "metrics.jsonl").open()) < 1e-4
    files = sorted((tmp_path / "run" / "rollouts").iterdir())
    visits = [json.loads(line)["group"] for file in files for line in file.open()]
    assert visits == list(range(len(visits)))


@pytest.mark.parametrize("steps", [3, 5], ids=["within a pass", "at its end"])
def test_a_finished_run_says_so_and_can_be_extended(relax, sft, steps, tmp_path):
    command = ["train", *sft, "checkpoint.every=null", "eval.holdout=2", "eval.every=5"]
    relax(*command, "run.steps=7", f"run.dir={tmp_path}/unbroken")
    relax(*command, f"run.steps={steps}")
    assert "finished already" in relax(*command, f"run.steps={steps}")
    assert f"is at step {steps}" in relax(*command, "run.steps=2", code=2)
    assert f"Resuming after step {steps}" in relax(*command, "run.steps=7")
    relax("compare", tmp_path / "run", tmp_path / "unbroken")


def test_a_torn_line_and_a_half_written_checkpoint_are_dropped(relax, sft, tmp_path):
    relax("train", *sft, f"run.dir={tmp_path}/unbroken")
    relax("train", *sft, "run.steps=2", "checkpoint.keep=1")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "loss": 1}\n{"step": 4, "lo')
    shutil.copytree(tmp_path / "unbroken/checkpoints/step-000003", tmp_path / "run/checkpoints/.step-000003.unfinished")
    assert "Resuming after step 2" in relax("train", *sft, "checkpoint.keep=1")
    relax("compare", tmp_path / "run", tmp_path / "unbroken")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000004"]


def test_a_run_that_ended_before_its_first_save_restarts(relax, rl, tmp_path):
    (tmp_path / "fail-2").touch()
    relax("train", *rl, "run.steps=2", code=1)
    assert "run.seed" in relax("train", *rl, "run.seed=1", code=2)
    (tmp_path / "fail-2").unlink()
    assert "restarts" in relax("train", *rl, "run.steps=2")
    assert [json.loads(line)["step"] for line in (tmp_path / "run" / "metrics.jsonl").open()] == [1, 2]


def test_a_broken_row_saves_the_run_and_its_correction_is_accepted(relax, sft, tmp_path):
    # Long enough that the check at the start does not reach the broken row.
    notes = "x" * (START_BYTES // 5)
    rows = [json.dumps({"prompt": f"Say {number}.", "completion": str(number), "notes": notes}) for number in range(9)]
    data = tmp_path / "many.jsonl"
    command = ["train", *sft, f"data.path={data}", "data.order=file", "run.steps=3", "checkpoint.every=null"]
    data.write_text("\n".join([*rows[:7], '{"prompt": "No answer."}', *rows[8:]]))
    printed = relax(*command, code=2)
    assert "row 8" in printed and "Step 2 is saved" in printed

    data.write_text("\n".join(rows))
    assert "Resuming after step 2" in relax(*command)
    relax(*command, f"run.dir={tmp_path}/unbroken")
    relax("compare", tmp_path / "run", tmp_path / "unbroken")
    data.write_text("\n".join(rows[1:]))
    assert "data.path" in relax(*command, code=2)


def test_by_default_a_run_saves_by_the_clock(relax, sft, tmp_path, monkeypatch):
    command = ["train", *sft, "checkpoint.every=null", "checkpoint.keep=9", "run.steps=2"]
    relax(*command, f"run.dir={tmp_path}/short")
    assert [path.name for path in tmp_path.glob("short/checkpoints/*")] == ["step-000002"]
    monkeypatch.setattr(saver, "DEFAULT_SECONDS", 0)
    relax(*command)
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_a_lora_checkpoint_holds_only_adapters(relax, sft, tmp_path):
    relax("train", *sft, "model.lora.rank=2", "run.steps=1")
    names = load_file(tmp_path / "run/checkpoints/step-000001/rank-00000.safetensors").keys()
    assert {name.split("/")[1] for name in names} == {"weights", "exp_avg", "exp_avg_sq", "step"}
    assert all(".lora_" in name for name in names)


@pytest.mark.slow
def test_a_checkpoint_loads_at_other_numbers_of_ranks(relax, start, rl, tmp_path):
    settings = [*rl, "rollout.staleness=1", "estimator.name=gae", "optim.lr=1e-3", "checkpoint.every=1"]
    relax("train", *settings, f"run.dir={tmp_path}/unbroken")
    for ranks, replicas, failing in ((3, 1, 2), (4, 2, 4)):
        (tmp_path / f"fail-{failing}").touch()
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        start(*settings, f"backend.replicas={replicas}", launcher=torchrun).ends_with(1)
        (tmp_path / f"fail-{failing}").unlink()
    assert "Resuming after step 3" in relax("train", *settings)

    runs = [tmp_path / "run", tmp_path / "unbroken"]
    resumed, unbroken = ([json.loads(line) for line in (run / "metrics.jsonl").open()] for run in runs)
    for name in ("reward/mean", "grad_norm", "critic/grad_norm", "staleness/mean"):
        assert [line[name] for line in resumed] == pytest.approx([line[name] for line in unbroken], rel=2e-3)
    torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in runs), atol=5e-4, rtol=0)
