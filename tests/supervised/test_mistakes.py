"""What `relax check` and `relax data` say about settings and files that would train something else than was meant."""

import json

import pytest

from relax_core.builtin.supervised.labels import MultiHot, MultiLabel, SingleLabel, class_name
from relax_core.cli import main
from relax_core.errors import UserError
from relax_core.testing.tiny import write_tiny_model
from relax_core.testing.tiny_media import write_tiny_media_model

SHORT, LONG = {"prompt": "a", "completion": "b"}, {"prompt": "a" * 90, "completion": "b"}


@pytest.fixture
def relax(run_settings, capsys):
    def run(command, *settings, code=0):
        assert main([*command.split(), *run_settings, *settings]) == code
        return capsys.readouterr()[bool(code)]

    return run


@pytest.fixture
def labelled(write):
    return lambda *labels, name="rows.jsonl": write([{"text": "a", "label": label} for label in labels], name)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("optim.epochs=3", "run.epochs"),
        ("data.max_prompt_tokens=9", "task.max_tokens"),
        ("rollout.group_size=2", "Leave it out"),
        ("reward.name=math", "Leave it out"),
        ("loss.kl_coef=0.1", "Leave it out"),
    ],
)
def test_a_setting_of_rl_is_refused(relax, setting, advice):
    error = relax("check", setting, code=2)
    assert f"{setting.partition('=')[0]} is for task.name=rl" in error and advice in error


@pytest.mark.parametrize(("row", "settings"), [(SHORT, []), (SHORT, ["task.batch_size=2"]), ({"text": "a"}, [])])
def test_a_forgotten_task_is_pointed_out(tiny, write, capsys, row, settings):
    assert main(["check", f"model.path={tiny()}", f"data.path={write([row])}", *settings]) == 2
    assert "et task.name." in capsys.readouterr().err


def test_short_rows_in_one_file_do_not_excuse_another_with_none(relax, write):
    short, long = write([SHORT], "short.jsonl"), write([LONG], "long.jsonl")
    for data, held_out, use in ((long, short, "trained"), (short, long, "measured")):
        error = relax("train", f"data.path={data}", f"eval.path={held_out}", "task.max_tokens=50", code=2)
        assert "long.jsonl, row 1" in error and f"nothing would be {use}" in error


def test_held_out_rows_that_are_trained_on_are_counted(relax, write, tmp_path):
    train, test = write([SHORT] * 9, "part-train.jsonl"), write([SHORT] * 4, "part-test.jsonl")
    assert "4 rows of eval.path are in" in relax("check", f"data.path={tmp_path}/part-*.jsonl", f"eval.path={test}")
    assert "2 rows of eval.path are in" in relax("check", f"data.path={train}@[:7]", f"eval.path={train}@[-4:]")
    assert "eval.path" not in relax("check", f"data.path={train}@[:5]", f"eval.path={train}@[-4:]")


def test_a_mix_says_how_much_of_each_file_is_seen(relax, write):
    large, small = write([SHORT] * 30, "large.jsonl"), write([SHORT] * 2, "small.jsonl")
    summary = relax("check", "data.path=null", f"data.mix.large.path={large}", f"data.mix.small.path={small}")
    assert "0.53 over large, 8.00 over small" in summary


def test_relax_data_marks_held_out_rows(relax, write):
    for setting, count in (("eval.holdout=3", 3), (f"eval.path={write([SHORT])}", 1)):
        notes = [json.loads(line).get("note") for line in relax("data --json", setting).splitlines()]
        assert notes.count("held out") == count


def test_alpaca_rows_need_no_chat_template(relax, write, tmp_path):
    (write_tiny_model(tmp_path / "base") / "chat_template.jinja").unlink()
    path = write([{"instruction": "Add", "input": "1 2 =", "output": "3"}])
    for setting in (f"model.path={tmp_path}/base", "data.chat_template=false"):
        assert "Add\n1 2 =⟦3<|endoftext|>⟧" in relax("data", f"data.path={path}", setting)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["['x', 'y']", "['x']"], "row 1: its label looks like a list"),
        (["[0 1]", "[1 1]"], "row 1: its label looks like a list"),
        (["0.5", "1.5", "n/a"], "row 3: its label 'n/a' must be a number"),
    ],
)
def test_broken_labels_do_not_become_classes(relax, labelled, labels, message):
    assert message in relax("check", "task.name=classification", f"data.path={labelled(*labels)}", code=2)


def test_held_out_labels_in_another_spelling_do_not_become_classes(relax, labelled):
    files = f"data.path={labelled('low', 'high')}", f"eval.path={labelled(0, 1, name='test.jsonl')}"
    assert "test.jsonl, row 1: its label 0" in relax("check", "task.name=classification", *files, code=2)
    assert "2 outputs: low, high" in relax("check", "task.name=classification", *files, "task.classes=[low,high]")


def test_a_classifier_reads_a_last_reply_of_weight_zero(relax, write):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 0}]
    path = write([{"messages": turns, "label": label} for label in "ab"])
    assert "A<|im_end|>\n⟦" in relax("data", "task.name=classification", f"data.path={path}")


def test_a_model_that_cannot_take_the_head_is_refused_by_check(relax, train, write, tmp_path):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c", "label": label} for label in "xy"]
    data, vision = f"data.path={write(rows)}", write_tiny_media_model(tmp_path / "vision")
    for task in ("classification", "reward_model"):
        assert "cannot be loaded as" in relax("check", f"task.name={task}", data, f"model.path={vision}", code=2)
    classifier = train("task.name=classification", data).folder / "model"
    assert "gives 2 scores" in relax("check", "task.name=reward_model", data, f"model.path={classifier}", code=2)


def test_codes_keep_their_spelling():
    assert list(map(class_name, ["01", "1e3", 2.0, "2.0", True])) == ["01", "1e3", "2", "2", "true"]


def test_an_index_stands_for_a_named_class_and_a_truth_value_does_not():
    assert MultiLabel(["a", "b", "c"]).target([0, 2]).tolist() == [1, 0, 1]
    assert SingleLabel(["yes", "no"]).target("1").tolist() == [0, 1]
    with pytest.raises(UserError, match="not one of"):
        SingleLabel(["yes", "no"]).target(True)
    with pytest.raises(UserError, match="a 0 or a 1"):
        MultiHot(["a", "b"]).target([0, 2])
