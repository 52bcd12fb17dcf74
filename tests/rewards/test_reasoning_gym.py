import json
import sys

import pytest

from relax_core import UserError
from relax_core.data.rows import read_rows


@pytest.fixture
def gym():
    return pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("task", ["leg_counting", "countdown", "n_queens", "rearc", "graph_color"])
def test_rows_from_a_file_score_as_in_the_package(gym, score, tmp_path, task):
    dataset = gym.create_dataset(task, size=1, seed=0)
    entry = dataset[0]
    record = {"prompt": entry["question"], "label": entry["answer"], "metadata": entry["metadata"]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(record, default=str))
    (row,) = read_rows(f"{tmp_path}/rows.jsonl", "prompt", None)
    answer = entry["answer"] or json.dumps(entry["metadata"]["possible_answer"])

    scores = score("reasoning_gym", row, f"Hm. <answer>{answer}</answer>", answer, "<answer>?</answer>")
    assert scores == [1, 1, dataset.score_answer("?", entry)]
    assert scores[2] < 1


@pytest.mark.parametrize(
    ("columns", "message"), [({}, "no metadata.source_dataset"), ({"source_dataset": "countdwn"}, "mean countdown")]
)
def test_a_row_must_name_its_task(gym, parts_for, row, columns, message):
    with pytest.raises(UserError, match=message):
        parts_for({"name": "reasoning_gym"}, row(**columns))


def test_without_the_package_the_error_names_it(parts_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match="needs the package reasoning-gym"):
        parts_for({"name": "reasoning_gym"})
