"""`relax eval` on a finished run, on its own rows and on other files."""

import json
import shutil

import pytest

from relax_core.cli import main

PAIRS = [{"prompt": f"Say {n}", "chosen": f"{n} yes", "rejected": f"no {n}!"} for n in range(4)]


@pytest.fixture
def evaluate(capsys, tmp_path):
    """The metrics and the predictions."""

    def run(*arguments):
        capsys.readouterr()
        (output := tmp_path / "predictions.jsonl").unlink(missing_ok=True)
        assert main(["eval", *map(str, arguments), "--predictions", str(output)]) == 0
        return json.loads(capsys.readouterr().out), [json.loads(line) for line in output.read_text().splitlines()]

    return run


@pytest.mark.parametrize("rank", [0, 4])
def test_a_dpo_run_is_measured_against_its_starting_model(train, write, evaluate, rank):
    path = write(PAIRS)
    run = train("task.name=dpo", f"data.path={path}", f"eval.path={path}", "run.steps=3", f"model.lora.rank={rank}")
    last, (metrics, _) = run.lines("eval.jsonl")[-1], evaluate(run.folder)
    assert last["loss"] < 0.6
    assert {"step": 3} | metrics == pytest.approx(last, abs=1e-4)


def test_dpo_is_not_measured_without_the_starting_model(train, tiny, write, tmp_path, capsys):
    settings = ("task.name=dpo", f"data.path={write(PAIRS)}", f"model.path={shutil.copytree(tiny(), tmp_path / 'b')}")
    assert main(["eval", *settings]) == 2
    assert "relax eval RUN_FOLDER" in capsys.readouterr().err
    run = train(*settings)
    shutil.rmtree(tmp_path / "b")
    assert main(["eval", str(run.folder)]) == 2
    assert "the model that the run started from" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["data.path", "eval.path"])
def test_a_file_that_the_command_names_is_measured_whole(train, write, chats, evaluate, tmp_path, key):
    other = write([{"messages": chat} for chat in chats[:5]], "other.jsonl")
    for held_out in ("eval.holdout=2", f"eval.path={tmp_path}/chats.jsonl@[:3]"):
        _, rows = evaluate(train(held_out, "run.steps=1").folder, f"{key}={other}")
        assert [row["row"] for row in rows] == [f"{other}, row {number}" for number in range(1, 6)]


def test_a_classifier_keeps_its_classes_on_another_file(train, write, evaluate, capsys):
    rows = [{"text": f"{label} {n}", "label": label} for n in range(3) for label in "abc"]
    run = train("task.name=classification", f"data.path={write(rows)}", "run.steps=20", "optim.lr=0.01")
    settings = ["task.name=classification", f"model.path={run.folder}/model"]
    settings += [f"data.path={write(rows[1:3], 'other.jsonl')}"]
    assert [row["prediction"] for row in evaluate(*settings)[1]] == ["b", "c"]
    for change in ("task.classes=[b,a,c]", "task.classes=[b,c]", "task.problem=regression"):
        assert main(["eval", *settings, change]) == 2
        assert "the model" in capsys.readouterr().err
    assert main(["eval", *settings, f"data.path={write([{'text': 'x', 'label': label} for label in 'bcd'])}"]) == 2
    assert "row 3: its label 'd'" in capsys.readouterr().err


def test_a_regression_stays_one_on_whole_numbers(train, write, evaluate):
    run = train("task.name=classification", f"data.path={write([{'text': 'a', 'label': 0.5}])}")
    other = write([{"text": "a", "label": label} for label in (1, 2)], "other.jsonl")
    metrics, _ = evaluate("task.name=classification", f"model.path={run.folder}/model", f"data.path={other}")
    assert "absolute_error" in metrics
