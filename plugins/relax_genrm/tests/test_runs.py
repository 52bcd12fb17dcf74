"""Judges through the command line."""

import json
import threading

import pytest

from relax_core.cli import main


def part(judge, **options):
    return {"name": "judge", "judge": judge, "template": "{prompt}{response}", "min_probability": 0} | options


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_each_request_reaches_its_own_model_in_a_run_that_repeats(model, config_file, plain_probabilities, tmp_path):
    pytest.importorskip("relax_fsdp")
    judges = {"quality": {"model": model(1)}, "safety": {"model": model(2)}}
    parts = {"quality": part("quality"), "safety": part("safety", weight=2)}
    config = config_file(judges=judges, reward={"parts": parts}, estimator={"name": "gdpo"})
    for name in ("run", "again"):
        assert main(["train", config, f"run.dir={tmp_path / name}", "rollout.staleness=1", "eval.holdout=2"]) == 0
    assert main(["compare", str(tmp_path / "run"), str(tmp_path / "again")]) == 0

    for group in lines(tmp_path / "run/rollouts/step-000003.jsonl"):
        for reply in group["replies"]:
            prompt = f"{group['prompt']}<response>\n{reply['text']}\n</response>\nAnswer with only No or Yes."
            for name, judge in judges.items():
                no, yes = plain_probabilities(judge["model"], prompt, "NY")
                assert reply["parts"][name] == pytest.approx(yes / (no + yes), abs=1e-4)
            assert reply["reward"] == pytest.approx(reply["parts"]["quality"] + 2 * reply["parts"]["safety"])
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["reward/quality"] != last["reward/safety"]
    assert last["grad_norm"] > 0
    # The saved config names the same run.
    assert main(["train", str(tmp_path / "run/config.yaml"), "run.steps=4"]) == 0


def test_an_evaluation_counts_missing_verdicts_and_leaves_them_out(scripted, config_file, capsys):
    server = scripted(lambda prompt: "Hmm." if prompt.startswith("0 plus") else "Verdict: Yes")
    parts = {"right": part("only", mode="generate"), "overlong": {"weight": 0}}
    assert main(["eval", config_file(judges={"only": server.judge}, reward={"parts": parts, "workers": 1})]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["reward/right"], metrics["reward/failed"]) == (1, 3)


def test_a_judge_that_stalls_holds_no_other_up(scripted, config_file, capsys):
    """The slow judge answers only once the other has seen all nine rows."""
    all_seen = threading.Event()

    def quickly(_):
        if len(quick.requests) == 9:
            all_seen.set()
        return {"No": 1}

    quick, slow = scripted(quickly), scripted(lambda _: {"Yes": 1} if all_seen.wait(20) else 400)
    judges, parts = {"slow": slow.judge, "quick": quick.judge}, {"slow": part("slow"), "quick": part("quick")}
    assert main(["eval", config_file(judges=judges, reward={"parts": parts})]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["reward/slow"], metrics["reward/quick"], metrics["reward/failed"]) == (1, 0, 0)


def test_yaml_reads_yes_and_no_as_booleans_but_they_stay_verdicts(scripted, config_file, capsys):
    server = scripted(lambda _: {"Yes": 0.25, "No": 0.75})
    config = config_file(judges={"only": server.judge}, reward={"name": "judge"})
    for verdicts, expected in (("[Yes, No]", 0.75), ("{Yes: 4, No: 0}", 1)):
        assert main(["eval", config, f"reward.verdicts={verdicts}"]) == 0
        assert json.loads(capsys.readouterr().out)["reward/mean"] == pytest.approx(expected)


def test_judges_without_a_reward_are_refused(model, config_file, capsys):
    assert main(["eval", config_file(judges={"only": {"model": model(1)}})]) == 2
    assert "no reward asks one" in capsys.readouterr().err


POOL = "judges.a.engine={name: sglang, command: 'true', gpus_each: 2}"
MISTAKES = {
    "reward.judge=c": "no judge named 'c'",
    "reward.judge=null": "set `judge` to one of: a, b",
    "judges.model=x": "judges.model is a section",
    "judges.a.modle=x": "Unknown key judges.a.modle. Did you mean model?",
    "judges.a.model=/nowhere": "judges.a.model: /nowhere does not exist",
    "judges.a.max_length=5000": "judges.a: it must read 5000 tokens, but its model's context is 1024",
    "reward.template=Good?": "the template has no {response}",
    "reward.template='{response} {lable}'": "row 1 has no lable",
    "reward.verdicts=[a]": "two or more different words",
    "reward.verdicts={a: 1, b: high}": "two or more different words",
    "reward.verdicts=[1, 10]": "start with the same token",
    "reward.rubric.a.weight=2": "rubric: a criterion is text",
    "reward.rubric.a={criterion: x, wieght: 2}": "rubric.a has no key wieght. Did you mean weight?",
    "reward.mode=generate": "judges.a.sampling.max_new_tokens",
    "reward.mode=generate|judges.a.sampling.top_k=5": "top_k needs the engine openai",
    "judges.a.engine.name=openai": "judges.a.engine.urls must list URLs",
    "engine.name=openai": "serves only judges",
    "judges.a.gpus=0": "judges.a.gpus must be at least 1",
    "judges.a.gpus=1.5": "judges.a.gpus",
    "judges.a.gpus=true": "judges.a.gpus",
    "judges.a.gpus=2": "the engine embedded starts no servers",
    f"{POOL}|judges.a.gpus=3": "judges.a.gpus is 3, which does not divide into servers of 2 GPUs",
    f"{POOL}|judges.a.gpus=4|judges.a.engine.servers=2": "not both",
    f"{POOL}|judges.a.gpus=6": "needs 2 GPUs on one node",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_before_any_weights_load(model, config_file, capsys, monkeypatch, mistake):
    monkeypatch.setattr("relax_core.job.Job.load_model", lambda _: pytest.fail("Weights were loaded."))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    judges = {"a": {"model": model(1)}, "b": {"model": model(2)}}
    assert main(["eval", config_file(judges=judges, reward={"name": "judge", "judge": "a"}), *mistake.split("|")]) == 2
    assert MISTAKES[mistake] in capsys.readouterr().err
