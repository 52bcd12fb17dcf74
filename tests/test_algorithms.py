"""Estimators, losses, filters and async training, in whole runs."""

import json
from statistics import fmean

import numpy as np
import pytest
import torch

from relax_core.cli import main
from relax_core.interfaces.estimator import Outcomes
from relax_core.registry import Registry

REGISTRY = Registry()


def gain(run):
    rewards = run.series("reward/mean")
    return fmean(rewards[-3:]) - fmean(rewards[:3])


@pytest.mark.parametrize("name", [e.component.name for e in REGISTRY.entries["estimator"] if e.package == "relax-core"])
def test_every_estimator_learns_from_stale_samples_within_the_bound(train, name):
    run = train(f"estimator.name={name}", "run.steps=14", "rollout.staleness=2", "run.deterministic=false")
    assert gain(run) > 0.08
    assert max(run.series("staleness/max")) in (1, 2)
    for step in range(1, 15):
        versions = [v for group in run.groups(step) for reply in group["replies"] for v in reply["versions"]]
        assert step - 3 <= min(versions) <= max(versions) <= step - 1


@pytest.mark.parametrize("name", REGISTRY.names("loss"))
def test_every_loss_learns_over_several_updates_a_step(train, name):
    sizes = ["run.steps=10", "rollout.group_size=16", "optim.minibatches=2", "optim.epochs=2"]
    run = train(f"loss.name={name}", *sizes, "optim.lr=5e-3")
    assert gain(run) > 0.08
    assert min(run.series("policy_shift")) > 1e-3
    assert max(run.series("logprob_gap")) < 1e-4


def test_a_deterministic_async_run_fixes_each_batchs_version(train):
    run = train("run.steps=5", "rollout.staleness=2", "run.deterministic=true")
    assert run.series("staleness/mean") == run.series("staleness/max") == [0, 1, 2, 2, 2]
    assert run.series("logprob_gap")[-1] > 0.01


def test_the_critic_learns_the_reward(train):
    run = train("estimator.name=gae", "run.steps=12", "optim.lr=0", "critic.lr=0.01")
    losses = run.series("critic/loss")
    assert run.metrics[0]["critic/value"] == 0
    assert fmean(losses[-3:]) < losses[0] / 3


def test_the_kl_penalty_holds_the_policy_back_and_the_entropy_bonus_spreads_it(train, tmp_path):
    weak, strong = (train("run.steps=10", f"loss.kl_coef={coef}").series("kl")[-3:] for coef in (1e-6, 10))
    assert fmean(strong) < fmean(weak) / 2
    (tmp_path / "flat.py").write_text("def zero():\n    return 0\n")
    entropy = train("run.steps=8", "loss.entropy_coef=1", f"reward.name={tmp_path}/flat.py:zero").series("entropy")
    assert fmean(entropy[-2:]) > entropy[0] + 0.2


def test_the_dynamic_filter_refills_a_step_and_gives_up_at_its_bound(train, tmp_path):
    (tmp_path / "some.py").write_text(
        "def half(label, response_ids):\n    return label % 2 * response_ids[0]\ndef none():\n    return 0\n"
    )
    run = train("filter.name=dynamic", f"reward.name={tmp_path}/some.py:half")
    assert run.series("groups/kept") == [4, 4, 4]
    assert max(run.series("groups/sampled")) > 4
    visits = [group["group"] for step in (1, 2, 3) for group in run.groups(step)]
    assert visits == list(range(len(visits)))

    run = train("filter.name=dynamic", f"reward.name={tmp_path}/some.py:none", "rollout.max_refills=2")
    assert (run.series("groups/kept"), run.series("groups/sampled")) == ([0, 0, 0], [12, 12, 12])


def test_the_dynamic_filter_looks_at_its_part_where_that_applies(train, run_settings, tmp_path):
    (tmp_path / "even.py").write_text("def flat(label):\n    return None if label % 2 else 1\n")
    run_settings.remove(f"reward.name={tmp_path}/odd.py:share")
    parts = [f"reward.parts.flat.name={tmp_path}/even.py:flat", f"reward.parts.odd.name={tmp_path}/odd.py:share"]
    run = train(*parts, "filter.name=dynamic", "filter.part=flat", "rollout.max_refills=0")
    for step, kept in enumerate(run.series("groups/kept"), 1):
        odd_rows = [group["replies"] for group in run.groups(step) if group["label"] % 2]
        assert kept == sum(len({reply["reward"] for reply in replies}) > 1 for replies in odd_rows)
    assert 0 < sum(run.series("groups/kept")) < 12


def test_importance_weights_can_be_turned_off(train):
    levels = [f"loss.importance.level={level}" for level in ("token", "none")]
    on, off = (train("rollout.staleness=1", "run.deterministic=true", level).series("loss") for level in levels)
    assert on[0] == pytest.approx(off[0], abs=1e-5) and on[1] != pytest.approx(off[1], abs=1e-3)


def test_a_mix_gives_each_file_its_share_and_its_curve(train, tmp_path):
    (tmp_path / "other.jsonl").write_text('{"question": "Why?"}\n')
    run = train(
        "data.path=null",
        f"data.mix.sums={{path: {tmp_path}/rows.jsonl, weight: 3}}",
        f"data.mix.why={{path: {tmp_path}/other.jsonl, prompt_key: question}}",
    )
    for step in (1, 2, 3):
        assert sorted(group["source"] for group in run.groups(step)) == ["sums", "sums", "sums", "why"]
    assert {"reward/source/sums", "reward/source/why"} <= run.metrics[0].keys()


def test_eval_scores_each_row_once_and_reports_pass_at_k(run_settings, tmp_path, capsys):
    (tmp_path / "known.py").write_text(
        "from collections import Counter\n"
        "calls = Counter()\n"
        "def first_of_even(prompt, label):\n"
        "    calls[prompt] += 1\n"
        "    return label % 2 == 0 and calls[prompt] == 1\n"
    )
    assert main(["eval", *run_settings, f"reward.name={tmp_path}/known.py:first_of_even", "eval.samples=4"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    expected = {"rows": 36, "reward/mean": 1 / 8, "pass@1": 1 / 8, "pass@2": 1 / 4, "pass@4": 1 / 2}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["stop/stop"] + metrics["stop/length"] == pytest.approx(1)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "global_std", "rloo"])
def test_uneven_groups_each_centre_on_zero(name):
    groups = torch.tensor([7, 7, 2, 7, 2, 5, 2, 7])
    rewards = torch.from_numpy(np.random.default_rng(0).random(8))
    outcomes = Outcomes(rewards, groups, torch.ones(8, 1, dtype=torch.bool), rewards[:, None])
    advantages = REGISTRY.load("estimator", name)().estimate(outcomes).advantages
    assert [advantages[groups == group].sum().item() for group in (7, 2, 5)] == pytest.approx([0, 0, 0], abs=1e-12)
    assert advantages[groups != 5].abs().min() > 0
