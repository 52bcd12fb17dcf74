import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax_core.cli import main
from relax_core.errors import RunError
from relax_core.export.output import RECORD, replacing_export
from relax_core.export.shards import Shards

IDS = torch.arange(5, 25)[None]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != RECORD}


def export(run, out, *more):
    return main(["export", str(run.folder), str(out), *more])


@pytest.fixture
def sharded(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    return folder


@pytest.mark.parametrize(("rank", "dtype"), [(0, "float32"), (0, "bfloat16"), (2, "bfloat16")])
def test_a_checkpoint_gives_the_same_files_as_the_final_model(train, sharded, tmp_path, capsys, rank, dtype):
    run = train(f"model.path={sharded}", f"model.lora.rank={rank}", f"model.dtype={dtype}")
    final = contents(run.folder / "model")
    assert export(run, tmp_path / "a") == 0
    assert "from the final model" in capsys.readouterr().out

    shutil.rmtree(run.folder / "model")
    (tmp_path / "rows.jsonl").unlink()
    moved = sharded.rename(tmp_path / "moved")
    assert export(run, tmp_path / "b", f"model.path={moved}") == 0
    assert "from the checkpoint of step 2" in capsys.readouterr().out
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == final
    assert AutoTokenizer.from_pretrained(tmp_path / "b").chat_template


def test_the_adapter_gives_the_merged_models_logits(train, tiny, tmp_path):
    run = train("model.lora.rank=2", "model.lora.alpha=12")
    merged = AutoModelForCausalLM.from_pretrained(run.folder / "model")(IDS).logits
    assert export(run, tmp_path / "a", "--adapter") == 0
    shutil.rmtree(run.folder / "model")
    assert export(run, tmp_path / "b", "--adapter") == 0
    for out in ("a", "b"):
        assert contents(tmp_path / out).keys() == {"adapter_config.json", "adapter_model.safetensors"}
        base = AutoModelForCausalLM.from_pretrained(tiny())
        assert (base(IDS).logits - merged).abs().max() > 0.1
        torch.testing.assert_close(
            PeftModel.from_pretrained(base, tmp_path / out)(IDS).logits, merged, atol=1e-4, rtol=0
        )


def test_a_run_that_stopped_past_its_model_exports_its_checkpoint(train, run_settings, tmp_path, capsys):
    run = train()
    (run.folder / ".model.unfinished").write_text("A file in this place makes the next export of the run fail.")
    assert main(["train", *run_settings, f"run.dir={run.folder}", "run.steps=3"]) == 1
    assert export(run, tmp_path / "out") == 0
    assert "from the checkpoint of step 3" in capsys.readouterr().out


def test_an_export_replaces_the_earlier_one_and_nothing_else(train, sharded, tmp_path):
    many, one, out = train(f"model.path={sharded}"), train("model.lora.rank=2"), tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("mine")
    for run, flags, source in ((many, [], "model"), (one, [], "model"), (one, ["--adapter"], "model/adapter")):
        assert export(run, out, *flags) == 0
        assert contents(out) == contents(run.folder / source) | {"README.md": b"mine"}
        assert {path.name for path in out.iterdir()} == {*contents(out), RECORD}


def test_files_that_relax_did_not_write_are_never_replaced(train, sharded, tmp_path, capsys):
    run, edited, own = train(), tmp_path / "edited", tmp_path / "own"
    assert export(run, edited) == 0
    (edited / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    own.mkdir()
    (own / "tokenizer.json").write_text("mine")
    for out in (sharded, edited, own, run.folder / "model"):
        before = contents(out)
        assert export(run, out) == 2
        assert "Move it away" in capsys.readouterr().err
        assert contents(out) == before


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    with replacing_export(tmp_path) as folder:
        (folder / "config.json").write_text("first")
    with pytest.raises(RunError, match="Cannot export"), replacing_export(tmp_path) as folder:
        (folder / "config.json").write_text("second")
        (folder / "no" / "folder").touch()
    assert contents(tmp_path) == {"config.json": b"first"}


def test_mistakes_are_named(train, tiny, tmp_path, capsys):
    run, out = train(), str(tmp_path / "out")
    for arguments, words in (
        ([tmp_path, out], "not a run's folder"),
        ([run.folder, out, "--adapter"], "has no adapter"),
        ([run.folder, tmp_path / "rows.jsonl"], "is a file"),
        ([run.folder, out, "--float32", f"model.path={tiny(seed=1)}"], "not the base model"),
        ([train("checkpoint.every=0").folder, out, "--float32"], "holds no checkpoint"),
    ):
        assert main(["export", *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err


def test_a_shard_is_written_before_the_next_is_gathered(sharded, tmp_path):
    base, out = Shards.of(sharded), tmp_path / "out"
    out.mkdir()
    written = {}

    def tensor(name):
        written[name] = len(list(out.iterdir()))
        return torch.zeros(base.tensors()[name])

    base.rewrite(out, base.tensors(), tensor)
    assert written == {name: number for number, names in enumerate(base.shapes.values()) for name in names}
