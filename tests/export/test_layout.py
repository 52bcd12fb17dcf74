import json
import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from relax_core.cli import main
from relax_core.testing.tiny_media import write_tiny_media_model

IDS = torch.arange(5, 25)[None]


def shards(folder):
    return {path.name: load_file(path) for path in sorted(folder.glob("model*.safetensors"))}


def tensors(folder):
    return {name: tensor for shard in shards(folder).values() for name, tensor in shard.items()}


def layout(folder):
    return {file: {name: tensor.shape for name, tensor in shard.items()} for file, shard in shards(folder).items()}


def changed(base, export):
    before, after = tensors(base), tensors(export)
    return {name for name, old in before.items() if old.dtype != after[name].dtype or not old.equal(after[name])}


def load(folder, auto=AutoModelForCausalLM, **settings):
    network, report = auto.from_pretrained(folder, output_loading_info=True, **settings)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return network


def masters(run):
    (file,) = max((run.folder / "checkpoints").iterdir()).glob("*.safetensors")
    saved = {name.partition("@")[0]: tensor for name, tensor in load_file(file).items()}
    return {name.removeprefix("model/weights/"): x for name, x in saved.items() if name.startswith("model/weights/")}


@pytest.fixture
def base(tiny, tmp_path):
    """A tiny checkpoint in several shards, or in one whose tensors `edit` has changed."""

    def write(kind="llama", dtype=torch.float32, edit=None):
        folder = shutil.copytree(tiny(kind), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
        load(tiny(kind), dtype=dtype).save_pretrained(folder, max_shard_size="1GB" if edit else "20KB")
        if edit:
            save_file(edit(tensors(folder)), folder / "model.safetensors", {"format": "pt"})
        return folder

    return write


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_trained_weights_lie_in_the_bases_shards(base, train, kind):
    run = train(f"model.path={(start := base(kind))}")
    model = run.folder / "model"
    assert len(layout(start)) > 2 and layout(model) == layout(start)
    index, base_index = (json.loads((at / "model.safetensors.index.json").read_text()) for at in (model, start))
    assert index["weight_map"] == base_index["weight_map"]
    assert index["metadata"]["total_size"] == base_index["metadata"]["total_size"]
    torch.testing.assert_close(dict(load(model).named_parameters()), masters(run), atol=0, rtol=0)
    assert len({path.stat().st_mode for path in model.iterdir()}) == 1


def test_a_tied_head_that_the_base_stores_is_trained_too(base, train):
    extra = {"mtp.0.weight": torch.ones(3, dtype=torch.float16)}
    start = base(edit=lambda stored: stored | extra | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()})
    model = train(f"model.path={start}").folder / "model"
    assert changed(start, model) == tensors(start).keys() - extra.keys()
    assert tensors(model)["lm_head.weight"].equal(tensors(model)["model.embed_tokens.weight"])


def test_a_base_without_the_networks_prefix_keeps_its_names(base, train):
    start = base("gpt2", edit=lambda stored: {name.removeprefix("transformer."): x for name, x in stored.items()})
    run = train(f"model.path={start}")
    assert layout(run.folder / "model") == layout(start)
    torch.testing.assert_close(dict(load(run.folder / "model").named_parameters()), masters(run), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("stored", "computed", "saved"),
    [
        (torch.bfloat16, "float32", torch.float32),
        (torch.float32, "bfloat16", torch.float32),
        (torch.float16, "bfloat16", torch.float32),
        (torch.bfloat16, "bfloat16", torch.bfloat16),
    ],
)
def test_untrained_tensors_keep_their_bytes_in_any_precision(base, train, stored, computed, saved):
    start = base(dtype=stored)
    run = train(f"model.path={start}", f"model.dtype={computed}", "model.lora.rank=2", "model.lora.targets=[v_proj]")
    model = run.folder / "model"
    adapted = {name for name in tensors(start) if "v_proj" in name}
    assert changed(start, model) == adapted
    assert {tensors(model)[name].dtype for name in adapted} == {saved} == {load(model).dtype}
    assert {tensor.dtype for tensor in load_file(model / "adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }


@pytest.mark.parametrize(("stored", "computed"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16")])
def test_updates_too_small_for_bfloat16_are_kept(base, train, stored, computed):
    run = train(f"model.path={(start := base(dtype=stored))}", f"model.dtype={computed}", "optim.lr=1e-6")
    loaded = dict(load(run.folder / "model").named_parameters())
    torch.testing.assert_close(loaded, masters(run), atol=0, rtol=0)
    assert not any(loaded[name].equal(old.float()) for name, old in tensors(start).items())


def test_a_merge_that_rounds_the_adapter_away_says_so(base, train, tmp_path, caplog):
    start = base(dtype=torch.bfloat16)
    run = train(f"model.path={start}", "model.dtype=bfloat16", "model.lora.rank=2", "optim.lr=1e-4")
    assert "--adapter or --float32" in caplog.text
    caplog.clear()
    assert main(["export", str(run.folder), str(tmp_path / "out"), "--float32"]) == 0
    assert "--float32" not in caplog.text
    plain = load(start, dtype=torch.float32)
    untrained = plain(IDS).logits
    expected = PeftModel.from_pretrained(plain, run.folder / "model" / "adapter")(IDS).logits
    assert (load(tmp_path / "out")(IDS).logits - expected).norm() < 0.01 * (untrained - expected).norm()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_classifier_gains_its_head_and_loses_the_vocabularys(base, train, tmp_path, rank):
    start = base("qwen3")
    run = train(f"model.path={start}", "task.name=classification", f"model.lora.rank={rank}")
    model = run.folder / "model"
    assert tensors(model).keys() == tensors(start).keys() - {"lm_head.weight"} | {"score.weight"}
    network = load(model, AutoModelForSequenceClassification)
    assert network.config.id2label == {0: "even", 1: "odd"}
    assert network.score.weight.equal(masters(run)["score.weight"])

    shutil.move(model, tmp_path / "final")
    assert main(["export", str(run.folder), str(tmp_path / "out")]) == 0
    assert not changed(tmp_path / "final", tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == (tmp_path / "final/config.json").read_text()


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_audio"])
def test_towers_that_were_not_built_keep_their_bytes(train, tmp_path, kind):
    start = write_tiny_media_model(tmp_path / "base", kind)
    model = train(f"model.path={start}", "model.dtype=bfloat16").folder / "model"
    assert layout(model) == layout(start)
    assert changed(start, model) == {name for name in tensors(start) if "language_model" in name or "lm_head" in name}
    assert {path.name for path in model.iterdir()} == {path.name for path in start.iterdir()}


def test_trained_towers_are_exported_from_a_checkpoint(train, tmp_path):
    start = write_tiny_media_model(tmp_path / "base")
    Image.effect_noise((20, 20), 50).save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "<image>What?", "response": "a", "images": ["a.png"]}))
    run = train(f"model.path={start}", "bridge.train_towers=true", "task.batch_size=1")
    assert main(["export", str(run.folder), str(tmp_path / "out"), "--float32"]) == 0
    assert any("visual" in name for name in changed(start, tmp_path / "out"))
    assert not changed(run.folder / "model", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_two_ranks_write_what_their_checkpoint_holds(base, train, tmp_path, rank):
    start = base("qwen3_moe", torch.bfloat16)
    run = train(f"model.path={start}", f"model.lora.rank={rank}", ranks=2)
    final = shutil.move(run.folder / "model", tmp_path / "final")
    assert main(["export", str(run.folder), str(tmp_path / "out")]) == 0
    assert layout(final) == layout(start)
    assert changed(start, final) and not changed(final, tmp_path / "out")
