"""Whole runs through the command line."""

import json

import pytest
import torch
from relax_megatron.testing import on_ranks
from safetensors.torch import load_file

from relax_core.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]

TASKS = {
    "sft": "task.name=sft task.batch_size=5 eval.holdout=3",
    "dpo": "task.name=dpo task.batch_size=5 eval.holdout=3",
    "reward_model": "task.name=reward_model task.batch_size=5",
    "classification": "task.name=classification task.batch_size=5 eval.holdout=3",
    "grpo": "loss.kl_coef=0.1 loss.entropy_coef=0.01 rollout.top_p=0.8 rollout.temperature=0.7 rollout.overlap=true",
    "gae": "estimator.name=gae optim.minibatches=2",
}


def lines(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def relax(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


@pytest.mark.parametrize(
    ("task", "kind", "ranks", "layout"),
    [
        ("sft", "qwen3", 1, ""),
        ("sft", "qwen3_moe", 4, "pp=2 ep=2"),
        ("dpo", "llama", 4, "cp=2 pp=2"),
        ("reward_model", "qwen3", 2, "tp=2"),
        ("classification", "llama", 2, "pp=2"),
        ("grpo", "qwen3", 2, "tp=2"),
        ("gae", "llama", 4, "tp=2 cp=2"),
    ],
)
def test_a_task_gives_what_it_does_on_fsdp(tiny, settings_of, tmp_path, task, kind, ranks, layout):
    pytest.importorskip("relax_fsdp")
    settings = [*settings_of(task, tiny(kind)), *TASKS[task].split(), "run.steps=2", "optim.lr=3e-4"]
    theirs, ours = tmp_path / "fsdp", tmp_path / "megatron"
    relax("train", *settings, f"run.dir={theirs}")
    megatron = ["backend.name=megatron", *(f"backend.{size}" for size in layout.split())]
    on_ranks(ranks, relax, "train", *settings, *megatron, f"run.dir={ours}")

    assert len(lines(ours / "metrics.jsonl")) == 2
    for name in ("metrics.jsonl", "eval.jsonl"):
        assert lines(ours / name) == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in lines(theirs / name)]
    weights, expected = (load_file(run / "model" / "model.safetensors") for run in (ours, theirs))
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)

    on_ranks(1, relax, "export", ours, tmp_path / "out", "--float32")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, atol=0, rtol=0)


def test_a_classifiers_adapter_is_exported_from_a_checkpoint(tiny, settings_of, tmp_path):
    settings = [*settings_of("classification", tiny()), *TASKS["classification"].split(), "model.lora.rank=2"]
    run, file = tmp_path / "run", "adapter_model.safetensors"
    on_ranks(2, relax, "train", *settings, "run.steps=2", "backend.name=megatron", "backend.pp=2", f"run.dir={run}")
    finished = (run / "model").rename(tmp_path / "finished")
    on_ranks(1, relax, "export", run, tmp_path / "out", "--adapter")
    adapter = load_file(tmp_path / "out" / file)
    assert all(tensor.any() for tensor in adapter.values()) and "base_model.model.score.weight" in adapter
    torch.testing.assert_close(adapter, load_file(finished / "adapter" / file), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "message"),
    [
        ("llama", {}, "run.ranks=6 backend.tp=2 backend.pp=2", "backend.pp=2 = 4 does not divide the run's 6 ranks"),
        ("llama", {}, "run.ranks=8 backend.tp=4 backend.cp=2", "= 8 does not divide the model's 4 attention heads"),
        ("llama", {}, "run.ranks=4 backend.pp=4 backend.interleave=2", "8 stages are more than the model's 4 layers"),
        ("llama", {}, "backend.interleave=2", "backend.interleave=2 needs a pipeline"),
        ("llama", {}, "run.ranks=2 backend.ep=2", "backend.ep=2, but the model has no experts"),
        ("llama", {"intermediate_size": 63}, "run.ranks=2 backend.tp=2", "feed-forward width of 63"),
        ("llama", {"attention_bias": True}, "", "no place for model.layers.0.self_attn.q_proj.bias"),
        ("llama", {"hidden_act": "relu"}, "", "no activation relu"),
        ("llama", {}, "model.lora.rank=2 model.lora.targets=[experts]", "the model has none"),
        ("llama", {}, "model.lora.rank=2 model.lora.targets=[qproj]", "Did you mean q_proj"),
        ("qwen3_moe", {}, "run.ranks=3 backend.ep=3", "backend.ep=3 does not divide the model's 4 experts"),
        ("qwen3_moe", {}, "run.ranks=2 backend.ep=4", "backend.ep=4 x backend.pp=1 = 4 does not divide"),
        ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": True}, "", "megatron-core cannot build this model"),
        ("gpt2", {}, "", "no bridge for gpt2 models"),
    ],
)
def test_check_refuses_what_cannot_run(tiny, settings_of, capsys, kind, changes, settings, message):
    common = [*settings_of("sft", tiny(kind, **changes)), "task.name=sft", "backend.name=megatron"]
    assert main(["check", *common, *settings.split()]) == 2
    assert message in capsys.readouterr().err
