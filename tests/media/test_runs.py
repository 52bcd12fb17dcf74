import base64
import json
import math
from pathlib import Path

import pytest
import torch

from relax_core.cli import main

SFT = ("task.name=sft", "task.batch_size=2", "data.order=file", "run.steps=2")


@pytest.fixture
def rows(image, video):
    """Taken in order by two ranks, one gets only text."""
    inline = base64.b64encode(Path(image(32, 32)["image"]).read_bytes()).decode()
    return [
        {"prompt": "<image>What is this?", "answer": "noise", "images": [image(48, 24)["image"]]},
        {"prompt": "What is nothing?", "answer": "quiet"},
        {"prompt": "<video>And <image>?", "answer": "more", "images": [inline], "videos": [video(24, 24, 3)["video"]]},
        {"prompt": "Why?", "answer": "because"},
    ]


@pytest.fixture
def run_settings(run_settings, tiny_media, tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = [setting for setting in run_settings if not setting.startswith(("reward.", "rollout."))]
    return [*shared, f"model.path={tiny_media()}"]


@pytest.fixture
def rl(tmp_path):
    sizes = ("rollout.prompts_per_step=4", "rollout.group_size=4", "rollout.max_tokens=6")
    return [f"reward.name={tmp_path}/odd.py:share", "reward.workers=1", *sizes]


@pytest.mark.parametrize("settings", [[], ["model.lora.rank=4", "loss.kl_coef=0.1"], ["bridge.train_towers=true"]])
def test_in_rl_the_trainer_sees_what_the_sampler_saw(train, rl, tmp_path, settings):
    run = train(*rl, f"eval.path={tmp_path}/rows.jsonl", *settings)
    assert max(run.series("logprob_gap")) < 1e-4
    assert min(run.series("grad_norm")) > 0
    assert [line["rows"] for line in run.lines("eval.jsonl")] == [4, 4]
    assert " bytes>" in json.dumps(run.groups(1))


@pytest.mark.slow
@pytest.mark.parametrize("towers", [False, True])
def test_a_rank_with_images_and_a_rank_with_text_train_as_one_rank_does(train, subject, towers):
    alone, shared = (train(*SFT, f"bridge.train_towers={towers}", ranks=ranks) for ranks in (1, 2))
    for name in ("loss", "grad_norm"):
        assert shared.series(name) == pytest.approx(alone.series(name), rel=1e-3)
    before, after = (subject().plain_network(folder).model.visual for folder in (None, shared.folder / "model"))
    assert all(map(torch.equal, before.parameters(), after.parameters())) != towers


def test_a_pair_about_an_image_starts_with_no_preference(train, tmp_path, rows):
    pairs = [row | {"chosen": row["answer"], "rejected": "no idea"} for row in rows]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    first, second = train(*SFT, "task.name=dpo", "task.batch_size=4", f"data.path={tmp_path}/pairs.jsonl").series(
        "loss"
    )
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert second < first


def test_data_workers_change_nothing(train):
    assert train(*SFT, "task.workers=1").untimed() == train(*SFT).untimed()


def test_lora_cannot_train_towers(run_settings, capsys):
    assert main(["train", *run_settings, *SFT, "model.lora.rank=4", "bridge.train_towers=true"]) == 2
    assert "bridge.train_towers cannot be set" in capsys.readouterr().err


def test_a_prompt_is_overlong_by_its_expanded_length(run_settings, rl, capsys):
    assert main(["check", *run_settings, *rl, "data.max_prompt_tokens=45"]) == 0
    assert "2 prompts over 45 tokens are left out" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["rl", "sft"])
def test_a_missing_file_is_named_with_its_row(run_settings, rows, capsys, task):
    Path(rows[0]["images"][0]).unlink()
    assert main(["check", *run_settings, f"task.name={task}"]) == 2
    assert f"row 1: Cannot read the image {rows[0]['images'][0]}: No such file" in capsys.readouterr().err


def test_a_text_model_refuses_media(run_settings, tiny, capsys):
    assert main(["check", *run_settings, f"model.path={tiny()}"]) == 2
    assert "row 1: it holds image input, but the model reads only text" in capsys.readouterr().err
