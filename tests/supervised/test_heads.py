"""DPO, reward models and classifiers, against what transformers computes from the exported model."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from relax_core.builtin.supervised.labels import problem_of
from relax_core.cli import main
from relax_core.modeling.scorer import Scorer

PAIRS = [{"prompt": f"Say {n}, " + "please " * n, "chosen": f"{n} yes", "rejected": f"no {n}!"} for n in range(8)]
TEXTS = [f"{word} {n}" + "." * n for n in range(4) for word in ("good", "bad")]


def chat(pair, side):
    return [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]


def reply_logprob(model, pair, side):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    ids = torch.tensor(tokenizer.apply_chat_template(chat(pair, side))["input_ids"])
    logprobs = network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[-len(pair[side]) - 2 :].sum().item()


def last_predictions(run):
    return run.lines(f"rollouts/eval-{len(run.metrics):06d}.jsonl")


def exported_scores(run, texts):
    network, report = AutoModelForSequenceClassification.from_pretrained(run.folder / "model", output_loading_info=True)
    assert not any(report.values())
    inputs = AutoTokenizer.from_pretrained(run.folder / "model")(texts, padding=True, return_tensors="pt")
    return network.config, network(**inputs).logits.detach()


@pytest.mark.parametrize("rank", [0, 4])
def test_dpo_learns_and_its_rewards_are_log_ratios(train, tiny, write, rank):
    path = write(PAIRS)
    run = train("task.name=dpo", f"data.path={path}", f"eval.path={path}", "run.steps=4", f"model.lora.rank={rank}")
    assert run.metrics[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert run.lines("eval.jsonl")[-1]["accuracy"] == 1
    for row, side in zip(last_predictions(run)[6:8], ("chosen", "rejected"), strict=True):
        ratio = reply_logprob(run.folder / "model", PAIRS[3], side) - reply_logprob(tiny(), PAIRS[3], side)
        assert (row["side"], row["reward"]) == (side, pytest.approx(0.1 * ratio, abs=1e-4))


def test_a_pairs_prompt_is_computed_once(train, write, monkeypatch):
    seen, forward = [], Scorer.forward
    monkeypatch.setattr(Scorer, "forward", lambda self, batch: seen.append(batch.tokens) or forward(self, batch))
    train("task.name=dpo", f"data.path={write([PAIRS[0] | {'prompt': 'x' * 700}])}")
    assert 700 < seen[-1] < 800


def test_a_reward_model_scores_as_transformers_does(train, tiny, write):
    path = write(PAIRS)
    run = train("task.name=reward_model", f"data.path={path}", f"eval.path={path}", "run.steps=6")
    assert run.lines("eval.jsonl")[-1]["accuracy"] == 1
    render = AutoTokenizer.from_pretrained(tiny()).apply_chat_template
    texts = [render(chat(pair, side), tokenize=False) for pair in PAIRS for side in ("chosen", "rejected")]
    rewards = [row["reward"] for row in last_predictions(run)]
    np.testing.assert_allclose(rewards, exported_scores(run, texts)[1].flatten(), atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "problem", "classes", "rank"),
    [
        (("yes", "no"), "single_label_classification", ["no", "yes"], 0),
        ((10, "9"), "single_label_classification", ["9", "10"], 4),
        ((["a", "b"], ["c"]), "multi_label_classification", ["a", "b", "c"], 0),
        (([1, 0, 1], [0, 0, 0]), "multi_label_classification", ["0", "1", "2"], 0),
        ((0.5, -1), "regression", ["0"], 0),
    ],
)
def test_classifiers_learn_and_load_in_transformers(train, tiny, write, capsys, labels, problem, classes, rank):
    path = write([{"text": text, "label": labels[index % 2]} for index, text in enumerate(TEXTS)])
    settings = (f"data.path={path}", f"eval.path={path}", f"model.path={tiny('qwen3')}", f"model.lora.rank={rank}")
    run = train("task.name=classification", *settings, "run.steps=20", "optim.lr=0.01")
    first, last = run.lines("eval.jsonl")
    assert last["loss"] < first["loss"] / 2 and last.get("accuracy", 1) == 1
    config, scores = exported_scores(run, TEXTS)
    assert (config.problem_type, list(config.id2label.values())) == (problem, classes)
    assert not any("lm_head" in name for name in run.weights())
    np.testing.assert_allclose([row["scores"] for row in last_predictions(run)], scores, atol=1e-4)

    capsys.readouterr()
    assert main(["eval", str(run.folder)]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(last["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ([0, 1, 2.0], "single_label"),
        (["1.5", "2"], "regression"),
        (["1.5", "high"], "single_label"),
        ([[0], [1]], "multi_label"),
        ([[0, 2], []], "multi_label"),
        ([[0, 1], [1, 1]], "multi_hot"),
        ([[0.1, 1], [1, 1]], "regression"),
    ],
)
def test_the_labels_suggest_the_problem(labels, problem):
    assert problem_of(labels) == problem


def test_an_unknown_label_is_named_with_its_row(run_settings, write, capsys):
    path = write([{"text": "a", "label": "yes"}, {"text": "b", "label": "yess"}])
    command = ["train", *run_settings, "task.name=classification", f"data.path={path}"]
    assert main([*command, "task.classes=[no,yes]"]) == 2
    assert "Put quotes around it" in capsys.readouterr().err
    assert main([*command, "task.classes=['no','yes']"]) == 2
    error = capsys.readouterr().err
    assert "rows.jsonl" in error and "2: its label 'yess'" in error and "Did you mean yes" in error
