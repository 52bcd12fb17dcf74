"""Whole runs through the command, on tiny models."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax_core.cli import main
from relax_core.config_parser import load_config

# Adam's first steps are as large for a gradient of rounding noise as for any other.
WEIGHT_TOLERANCE = {"atol": 1e-3, "rtol": 0}


def plain_logprobs(network, tokenizer, group, reply, temperature=1.0):
    chat = [{"role": "user", "content": group["prompt"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    logits = network(torch.tensor([prompt + reply["ids"]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply["ids"])), reply["ids"]]


def plain_grpo_gradient_norm(model, groups, temperature=1.0, counts=lambda reply: True):
    """GRPO as in its paper, a reply at a time, from the saved rollouts."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    tokens = sum(len(reply["ids"]) for group in groups for reply in group["replies"] if counts(reply))
    for group in groups:
        rewards = np.array([reply["reward"] for reply in group["replies"]])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        for reply, advantage in zip(group["replies"], advantages, strict=True):
            if counts(reply):
                (-advantage * plain_logprobs(network, tokenizer, group, reply, temperature).sum() / tokens).backward()
    return torch.nn.utils.get_total_norm([parameter.grad for parameter in network.parameters()]).item()


def assert_same_run(first, second, tolerance=2e-3):
    for one, other in zip(first.untimed(), second.untimed(), strict=True):
        assert one == pytest.approx(other, rel=tolerance, abs=1e-5)
    assert first.groups(1) == second.groups(1)
    torch.testing.assert_close(first.weights(), second.weights(), **WEIGHT_TOLERANCE)


@pytest.mark.parametrize("rank", [0, 8])
def test_a_run_learns_and_leaves_a_model_that_transformers_loads(train, rank, capsys):
    sizes = ["run.steps=12", "rollout.group_size=16", "eval.holdout=8", "eval.every=5", "eval.samples=4"]
    run = train(*sizes, f"model.lora.rank={rank}")
    evaluations = run.lines("eval.jsonl")
    assert [line["step"] for line in evaluations] == [0, 5, 10, 12]
    assert evaluations[-1]["reward/mean"] > evaluations[0]["reward/mean"] + 0.1
    assert max(run.series("logprob_gap")) < 1e-4
    assert {"step", "loss", "grad_norm", "time/step", "reward/mean", "tokens/reply"} <= run.metrics[0].keys()
    assert "tokens/s  0:00:00 left" in capsys.readouterr().out

    held_out = {group["prompt"] for group in run.lines("rollouts/eval-000012.jsonl")}
    assert len(held_out) == 8
    assert held_out.isdisjoint(group["prompt"] for step in range(1, 13) for group in run.groups(step))
    assert main(["eval", str(run.folder)]) == 0
    assert json.loads(capsys.readouterr().out)["reward/mean"] == pytest.approx(evaluations[-1]["reward/mean"])
    assert AutoModelForCausalLM.from_pretrained(run.folder / "model").config._attn_implementation == "sdpa"


def test_the_first_gradient_is_that_of_plain_grpo_with_flat_groups_skipped(train, tiny, tmp_path):
    (tmp_path / "some.py").write_text("def flat(label, response_ids):\n    return label % 2 * response_ids[0] / 3\n")
    run = train("run.steps=1", "rollout.temperature=0.6", f"reward.name={tmp_path}/some.py:flat")
    groups = run.groups(1)
    assert 0 < sum(group["label"] % 2 for group in groups) < len(groups)
    assert run.series("grad_norm") == pytest.approx([plain_grpo_gradient_norm(tiny(), groups, 0.6)], rel=1e-4)


def test_masked_truncated_replies_leave_the_divisor(train, tiny):
    run = train("run.steps=1", "rollout.max_tokens=90", "loss.mask_truncated=true")
    assert 0 < run.metrics[0]["stop/length"] < 1
    expected = plain_grpo_gradient_norm(tiny(), run.groups(1), counts=lambda reply: reply["stop"] == "stop")
    assert run.series("grad_norm") == pytest.approx([expected], rel=1e-4)


def test_a_step_with_no_signal_still_reports(train, tmp_path):
    (tmp_path / "flat.py").write_text("def tenth():\n    return 0.1\n")
    run = train("run.steps=1", "rollout.group_size=3", f"reward.name={tmp_path}/flat.py:tenth")
    assert (run.metrics[0]["loss"], run.metrics[0]["grad_norm"]) == (0, 0)
    assert run.metrics[0]["logprob_gap"] < 1e-4


@pytest.mark.parametrize("setting", ["rollout.top_p=0.8", "loss.kl_coef=0.1"])
def test_sampler_trainer_and_reference_agree_before_any_update(train, tiny, setting):
    model = tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    first = train(f"model.path={model}", "run.steps=1", "rollout.temperature=0.6", setting).metrics[0]
    assert first["logprob_gap"] < 1e-4
    assert abs(first.get("kl", 0)) < 1e-8


@pytest.mark.parametrize("kind", ["qwen3_moe", "lfm2"])
def test_the_engine_follows_the_trainer_on_other_architectures(train, tiny, kind):
    assert max(train(f"model.path={tiny(kind)}").series("logprob_gap")) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU run is deterministic by default")
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_seed_repeats_a_run_exactly(train, staleness):
    first, again, other = (
        train(f"run.seed={seed}", "run.steps=5", f"rollout.staleness={staleness}") for seed in (1, 1, 2)
    )
    assert first.untimed() == again.untimed() != other.untimed()
    torch.testing.assert_close(first.weights(), again.weights(), atol=0, rtol=0)


def test_micro_batches_and_overlap_do_not_change_a_run(train):
    settings = ["rollout.max_tokens=60", "run.steps=2", "optim.lr=1e-3"]
    plain = train(*settings, "rollout.overlap=false")
    assert_same_run(plain, train(*settings, "rollout.overlap=true", "backend.micro_batch_tokens=100"))


@pytest.mark.parametrize(
    "settings",
    [
        # Three prompts in micro-batches of one reply: the ranks have 8 and 4.
        ["rollout.prompts_per_step=3", "backend.micro_batch_tokens=1", "rollout.overlap=true", "eval.holdout=3"],
        pytest.param(["rollout.prompts_per_step=1", "model.lora.rank=4", "loss.kl_coef=0.1"], marks=pytest.mark.slow),
        pytest.param(["estimator.name=gae", "optim.minibatches=2", "loss.kl_coef=0.1"], marks=pytest.mark.slow),
        pytest.param(["filter.name=dynamic", "rollout.max_tokens=1", "rollout.staleness=1"], marks=pytest.mark.slow),
    ],
    ids=["uneven", "idle rank with lora", "ppo", "filtered async"],
)
def test_one_and_two_ranks_agree(train, settings):
    settings = [*settings, "optim.lr=1e-3", "run.deterministic=true"]
    one, two = train(*settings), train(*settings, ranks=2)
    assert_same_run(one, two)
    assert max(two.series("logprob_gap")[: 1 if "rollout.staleness=1" in settings else None]) < 1e-4
    exported = AutoModelForCausalLM.from_pretrained(two.folder / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.slow
def test_a_nan_gradient_on_one_rank_skips_the_step_on_all(train, tiny, tmp_path, monkeypatch):
    (tmp_path / "poison.py").write_text(
        "import os\n"
        "from relax_core import Component, hookimpl\n"
        "from relax_core.interfaces.loss import PolicyLoss\n"
        "class Poison(PolicyLoss):\n"
        "    def terms(self, steps):\n"
        "        return steps.logp * float('nan' if os.environ['RANK'] == '1' else 1)\n"
        "@hookimpl\n"
        "def relax_losses():\n"
        "    return [Component('poison', Poison, 'NaN on rank 1')]\n"
    )
    (info := tmp_path / "poison-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: poison\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[relax]\npoison = poison\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    run = train("loss.name=poison", "run.steps=2", ranks=2)
    assert run.series("updates/skipped") == [1, 1]
    assert run.series("grad_norm") == [None, None]
    start = AutoModelForCausalLM.from_pretrained(tiny()).state_dict()
    assert all(torch.equal(tensor, start[name]) for name, tensor in run.weights().items())
    shards = [load_file(path) for path in run.folder.glob("checkpoints/*/rank-*.safetensors")]
    optimizer = [tensor for shard in shards for name, tensor in shard.items() if "/weights/" not in name]
    assert len(shards) == 2 and not any(tensor.any() for tensor in optimizer)


def test_gsm8k_trains_given_its_column_names(train, public_file):
    run = train(
        f"data.path={public_file('gsm8k.jsonl')}",
        "data.prompt_key=question",
        "data.label_key=answer",
        "reward.name=math",
    )
    assert run.series("reward/failed") == [0, 0, 0]


def test_a_secret_from_the_environment_reaches_the_reward_and_no_file(train, tmp_path, monkeypatch):
    (tmp_path / "keyed.py").write_text("def score(response_ids, key):\n    return len(key) + response_ids[0] % 2\n")
    monkeypatch.setenv("JUDGE_KEY", "hunter2-secret")
    run = train(f"reward.name={tmp_path}/keyed.py:score", "reward.kwargs.key=${oc.env:JUDGE_KEY}", "run.steps=1")
    assert run.metrics[0]["reward/mean"] >= len("hunter2-secret")
    assert not [file for file in run.folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert load_config(run.folder / "config.yaml").reward["kwargs"]["key"] == "hunter2-secret"
    monkeypatch.delenv("JUDGE_KEY")
    assert main(["export", str(run.folder), str(tmp_path / "out"), "--float32"]) == 0
