import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax_core.builtin.supervised import survey
from relax_core.cli import main
from relax_core.data.order import RowOrder
from relax_core.testing.tiny import tiny_tokenizer, write_tiny_model

MARKED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}"
)


def plain_loss(model, chats):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    losses = []
    for chat in chats:
        encoded = tokenizer.apply_chat_template(chat, chat_template=MARKED_CHATML, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["assistant_masks"]).bool()
        logits = network(ids[None]).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]].tolist()
    return np.mean(losses)


def test_the_loss_curve_equals_trls(train, tiny, chats, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    run = train("data.order=file", "run.epochs=4", "backend.micro_batch_tokens=200", "optim.schedule=linear")
    tokenizer = AutoTokenizer.from_pretrained(tiny(), chat_template=MARKED_CHATML)
    config = SFTConfig(
        output_dir=tmp_path / "trl", num_train_epochs=4, per_device_train_batch_size=8, learning_rate=0.003,
        assistant_only_loss=True, train_sampling_strategy="sequential", logging_steps=1, save_strategy="no",
        bf16=False, use_cpu=True, report_to="none", disable_tqdm=True,
    )  # fmt: skip
    rows = Dataset.from_list([{"messages": chat} for chat in chats])
    trl = SFTTrainer(str(tiny()), config, train_dataset=rows, processing_class=tokenizer)
    trl.train()
    expected = [line["loss"] for line in trl.state.log_history if "loss" in line]
    assert len(expected) == 12 and expected[-1] < expected[0] - 1
    np.testing.assert_allclose(run.series("loss"), expected, atol=1e-4, rtol=0)


def test_workers_and_micro_batches_do_not_change_the_run(train):
    alone = train("run.epochs=2", "task.workers=0")
    assert train("run.epochs=2", "task.workers=2").untimed() == alone.untimed()
    split = train("run.epochs=2", "backend.micro_batch_tokens=1")
    np.testing.assert_allclose(split.series("grad_norm"), alone.series("grad_norm"), rtol=1e-4)


@pytest.mark.slow
def test_two_ranks_agree_with_one_even_when_one_has_no_row(train):
    settings = ("task.batch_size=6", "eval.holdout=3", "backend.micro_batch_tokens=100")  # The last step has one row.
    one, two = train(*settings), train(*settings, ranks=2)
    for name in ("loss", "grad_norm", "tokens/trained"):
        np.testing.assert_allclose(two.series(name), one.series(name), rtol=1e-4)
    assert two.lines("eval.jsonl")[-1] == pytest.approx(one.lines("eval.jsonl")[-1], rel=1e-4)


def test_evaluation_gives_the_perplexity_of_the_exported_model(train, write, chats, capsys, tmp_path):
    run = train(f"eval.path={write([{'messages': chat} for chat in chats[:11]])}")
    last = run.lines("eval.jsonl")[-1]
    assert last["perplexity"] == pytest.approx(math.exp(plain_loss(run.folder / "model", chats[:11])), rel=1e-4)
    capsys.readouterr()
    assert main(["eval", str(run.folder), "--predictions", str(tmp_path / "out.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(last["loss"], rel=1e-5)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(rows) == 11
    assert rows[4]["loss"] == pytest.approx(plain_loss(run.folder / "model", chats[4:5]), rel=1e-4)


def test_evaluation_can_write_the_models_own_replies(train, write, chats):
    run = train(f"eval.path={write([{'messages': chat} for chat in chats[:3]])}", "task.generate=5")
    network = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    for chat, row in zip(chats[:3], run.lines("rollouts/eval-000003.jsonl"), strict=True):
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_tensors="pt")
        reply = network.generate(**prompt, max_new_tokens=5, do_sample=False, eos_token_id=[0, 2])
        assert row["prediction"] == tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        assert row["reference"] == chat[-1]["content"] + "<|im_end|>\n"


def test_a_role_that_is_a_token_of_its_own_is_still_a_role(run_settings, tmp_path, capsys):
    tokenizer = tiny_tokenizer(MARKED_CHATML)
    tokenizer.add_tokens(["user", "assistant"])
    tokenizer.save_pretrained(write_tiny_model(tmp_path / "model", vocab_size=len(tokenizer)))
    assert main(["data", "--json", "--rows=1", *run_settings, f"model.path={tmp_path}/model"]) == 0
    assert json.loads(capsys.readouterr().out)["trained"] == ["0<|im_end|>\n"]


def test_each_row_is_either_held_out_or_trained_once_an_epoch(train):
    whole, run = train(), train("eval.holdout=5", "run.epochs=2")
    held_out = run.lines("eval.jsonl")[0]["tokens/trained"]
    assert sum(run.series("tokens/trained")) == 2 * (sum(whole.series("tokens/trained")) - held_out)


@pytest.mark.parametrize(("truncate", "left_out"), [("false", 2), ("true", 1)])
def test_overlong_rows_are_counted(train, write, capsys, truncate, left_out):
    rows = [("a", "b"), ("a" * 90, "b"), ("a", "b" * 90)]
    path = write([{"prompt": prompt, "completion": completion} for prompt, completion in rows])
    (metrics,) = train(f"data.path={path}", "task.max_tokens=50", f"task.truncate={truncate}").metrics
    assert (metrics["rows/overlong"], metrics["rows/left_out"]) == (2, left_out)
    assert f"2 of them are over 50 tokens, and {left_out} are left out" in capsys.readouterr().out


def test_a_run_with_nothing_left_to_train_fails(run_settings, capsys):
    assert main(["train", *run_settings, "task.max_tokens=8", "task.truncate=true"]) == 2
    assert "nothing would be trained" in capsys.readouterr().err


def test_a_step_with_no_row_left_changes_nothing(train, write):
    short, long = {"prompt": "a", "completion": "b"}, {"prompt": "a" * 90, "completion": "b"}
    settings = ("task.batch_size=1", "task.max_tokens=50", "data.order=file")
    run = train(f"data.path={write([short, long])}", *settings)
    assert run.series("updates/skipped") == [0, 1]
    torch.testing.assert_close(run.weights(), train(f"data.path={write([short])}", *settings).weights(), atol=0, rtol=0)


def test_check_reads_the_rows_that_training_starts_without(run_settings, write, chats, monkeypatch, capsys):
    monkeypatch.setattr(survey, "START_BYTES", 500)
    path = write([*({"messages": chat} for chat in chats), {"messages": [{"role": "user", "content": "?"}]}])
    settings = [*run_settings, f"data.path={path}", "data.order=file", "task.workers=1"]
    assert main(["check", *settings]) == 2
    assert "23" in (error := capsys.readouterr().err)
    assert main(["train", *settings]) == 2
    assert capsys.readouterr().err.startswith(error.strip())


@pytest.mark.slow
def test_one_ranks_data_error_stops_all_with_that_error(run_settings, write, chats):
    path = write([*({"messages": chat} for chat in chats), {"messages": [{"role": "user", "content": "?"}]}])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "--monitor-interval=3", "-m", "relax_core", "train", *run_settings]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, f"data.path={path}"], capture_output=True, text=True, timeout=200, env=environment
    )
    assert result.returncode and result.stderr.count("no reply to learn") == 2


def test_relax_data_shows_the_trained_text(run_settings, chats, write, capsys):
    assert main(["data", "--json", *run_settings]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["trained"] for row in rows] == [[m["content"] + "<|im_end|>\n" for m in chat[1::2]] for chat in chats]
    assert rows[0]["text"] == "<|im_start|>user\n0 plus 0?<|im_end|>\n<|im_start|>assistant\n0<|im_end|>\n"
    assert main(["data", *run_settings, f"data.path={write([{'prompt': 'a' + chr(27), 'completion': 'é'}])}"]) == 0
    assert "a\\x1b<|im_end|>\n<|im_start|>assistant\n⟦é<|im_end|>\n⟧" in capsys.readouterr().out


def test_the_order_can_be_read_from_any_visit():
    def order():
        return RowOrder({"a": range(5), "b": range(10, 19), "c": range(20, 22)}, {"a": 3, "b": 1, "c": 0.1}, seed=4)

    stream = [row for _, row in order().take(300)]
    assert all(order().at(range(start, start + 7)) == stream[start : start + 7] for start in range(290))


def test_ms_swifts_order_is_a_dataset_shuffle_and_then_randperm():
    from datasets import Dataset

    shuffled = Dataset.from_dict({"row": range(30)}).shuffle(seed=np.random.RandomState(42).randint(0, 2**31 - 1))
    epochs = [torch.randperm(30, generator=torch.Generator().manual_seed(42 + epoch)).tolist() for epoch in range(2)]
    expected = [shuffled[index]["row"] for epoch in epochs for index in epoch]
    assert RowOrder({"": range(30)}, {"": 1}, 42, "ms-swift").at(range(60)) == expected


@pytest.mark.parametrize(
    ("name", "task"),
    [("alpaca.json", "sft"), ("gsm8k.jsonl", "sft"), ("sharegpt_tools.json", "sft"), ("sharegpt_pairs.json", "dpo")],
)
def test_public_files_train_as_they_are(train, tiny, public_file, name, task):
    model = tiny(max_position_embeddings=32768)
    settings = (f"model.path={model}", f"task.name={task}", "task.batch_size=2", "run.steps=2")
    run = train(f"data.path={public_file(name)}@[:8]", *settings)
    assert all(line["tokens/trained"] and line["grad_norm"] and not line["rows/left_out"] for line in run.metrics)
