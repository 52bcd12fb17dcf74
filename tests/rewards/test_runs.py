import json

import pytest
import yaml

from relax_core.cli import main
from relax_core.config_parser import load_config
from relax_core.job import Job
from relax_core.rewards.advantages import assign_advantages
from relax_core.rewards.parts import RewardParts

IN_TURN = """
    import itertools
    scores = itertools.cycle({})
    def f():
        return next(scores)
"""


def test_failed_rewards_are_left_out_and_counted(train, function, monkeypatch):
    advantages = []

    def watched(trajectories, *rest):
        dropped = assign_advantages(trajectories, *rest)
        advantages.extend((t.verdict.reward, t.sample.signals["advantage"][0]) for t in trajectories)
        return dropped

    monkeypatch.setattr("relax_core.builtin.rl.task.assign_advantages", watched)
    name = function(IN_TURN.format("[1, None, 0, float('nan')]"))
    run = train(f"reward.name={name}", "estimator.name=dr_grpo", "rollout.prompts_per_step=1", "run.steps=1")
    assert [reply["reward"] for reply in run.groups(1)[0]["replies"]] == [1, None, 0, None]
    assert (run.series("reward/failed"), run.series("reward/mean")) == ([2], [0.5])
    assert advantages == [(1, 0.5), (0, -0.5)]


def test_a_run_stops_when_most_rewards_fail(run_settings, function, capsys):
    name = function(IN_TURN.format("[1, 0, 0, 0]").replace("next(scores)", "1 / next(scores)"))
    assert main(["train", *run_settings, f"reward.name={name}"]) == 1
    assert "failed on 12 of 16 replies. f: ZeroDivisionError: division by zero (reward.py" in capsys.readouterr().err


def test_a_missing_column_is_found_before_the_run_starts(run_settings, function, tmp_path, capsys):
    assert main(["train", *run_settings, f"reward.name={function('def f(completions, solution): ...')}"]) == 2
    assert "has no column 'solution'" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_parts_have_metrics_and_the_saved_config_evaluates(run_settings, function, tmp_path, capsys):
    rows = [{"prompt": "Why?", "label": "x", "data_source": source} for source in "aabb"]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    name = function("def f(value): return {'score': value, 'twice': 2 * value}")
    parts = {
        "first": {"name": name, "kwargs": {"value": 1}, "weight": 3, "sources": ["a"]},
        "second": {"name": name, "kwargs": {"value": 5}, "sources": ["b"]},
        "overlong": {"weight": 0},
    }
    (tmp_path / "parts.yaml").write_text(yaml.safe_dump({"reward": {"parts": parts}}))
    settings = [setting for setting in run_settings if not setting.startswith("reward.name")]
    assert main(["train", f"{tmp_path}/parts.yaml", *settings, "run.steps=1"]) == 0
    trained = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    capsys.readouterr()
    assert main(["eval", f"{tmp_path}/run"]) == 0
    evaluated = json.loads(capsys.readouterr().out)

    expected = {"mean": 4, "first": 1, "second": 5, "second/twice": 10, "source/a": 3, "source/b": 5}
    for metrics in (trained, evaluated):
        assert {key: metrics[f"reward/{key}"] for key in expected} == expected
        assert -1 <= metrics["reward/overlong"] <= 0


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["reward.name=overlong", "reward.buffer=0.5"],
        ["reward.name=F", "reward.kwargs.a=[1]"],
        ["reward.name=function", "reward.path=F"],
        ["reward.parts.mine.name=F", "reward.parts.f1.weight=2"],
    ],
)
def test_the_resolved_section_loads_again_unchanged(function, tmp_path, settings):
    name = function("def f(**all): ...")
    job = Job(load_config(None, ["model.path=unused", *(setting.replace("=F", f"={name}") for setting in settings)]))
    RewardParts(job, [])
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump({"reward": job.config.reward}))
    again = Job(load_config(tmp_path / "saved.yaml", ["model.path=unused"]))
    RewardParts(again, [])
    assert again.config.reward == job.config.reward
