"""Loading, checkpoints and export."""

import json
import shutil

import pytest
import torch
from relax_megatron.testing import Trainee, on_ranks, weighted_logprobs
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from relax_core import UserError
from relax_core.checkpoints.shards import ShardCopy, ShardReader

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def save(trainee, folder):
    state, ranks = trainee.backend.state(), trainee.job.ranks
    shards = ShardCopy(state, ranks)
    shards.take(state)
    shards.write(folder / f"{ranks.rank}.safetensors")
    ranks.on_first(lambda: (folder / "shapes.json").write_text(json.dumps(shards.shapes)))


def restore(trainee, folder):
    reader = ShardReader(list(folder.glob("*.safetensors")), json.loads((folder / "shapes.json").read_text()))
    assert not reader.incomplete()
    trainee.backend.restore(reader.load)
    return trainee


@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [
        ("llama", "float32", ["backend.tp=2", "backend.pp=2"]),
        ("qwen2", "bfloat16", ["backend.tp=4"]),
        ("qwen3_moe", "bfloat16", ["backend.ep=2"]),
    ],
)
def test_import_and_export_give_the_same_bytes(tiny, tmp_path, kind, dtype, layout):
    base = tmp_path / "base"
    shutil.copytree(tiny(kind), base, ignore=shutil.ignore_patterns("*.safetensors"))
    network = AutoModelForCausalLM.from_pretrained(tiny(kind), dtype=dtype)
    network.model.norm.weight.data[0] = -0.0
    network.save_pretrained(base, max_shard_size="40KB")

    on_ranks(4, lambda: Trainee(base, "model.dtype=bfloat16", *layout).backend.export(tmp_path / "out"))
    files = list(base.glob("*.safetensors"))
    assert len(files) > 1
    for file in files:
        assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("kind", "settings", "layout", "other_ranks", "other_layout"),
    [
        ("llama", ["model.dtype=bfloat16"], ["backend.pp=2"], 2, ["backend.tp=2"]),
        ("qwen3_moe", [], ["backend.tp=2", "backend.ep=2"], 3, []),
        ("qwen3_moe", ["model.lora.rank=3", "model.lora.targets=[k_proj,experts]"], ["backend.ep=2"], 1, []),
    ],
)
def test_a_checkpoint_resumes_exactly_and_loads_in_another_layout(
    tiny, tmp_path, kind, settings, layout, other_ranks, other_layout
):
    model, expected = tiny(kind), tmp_path / "expected.pt"

    def train():
        unbroken = Trainee(model, *settings, *layout)
        unbroken.update()
        save(unbroken, tmp_path)
        saved = unbroken.state(), unbroken.weights()
        unbroken.job.ranks.on_first(lambda: torch.save(saved, expected))
        resumed = restore(Trainee(model, *settings, *layout), tmp_path)
        assert resumed.update() == unbroken.update()
        assert_identical((resumed.state(), resumed.weights()), (unbroken.state(), unbroken.weights()))

    def load():
        other = restore(Trainee(model, *settings, *other_layout), tmp_path)
        assert_identical((other.state(), other.weights()), torch.load(expected))

    on_ranks(4, train)
    on_ranks(other_ranks, load)


def test_a_checkpoint_goes_on_in_the_fsdp_backend(tiny, tmp_path):
    pytest.importorskip("relax_fsdp")
    model = tiny()

    def train():
        trainee = Trainee(model, "backend.tp=2")
        trainee.update()
        save(trainee, tmp_path)
        trainee.update()
        weights = trainee.weights()
        trainee.job.ranks.on_first(lambda: torch.save(weights, tmp_path / "expected.pt"))

    on_ranks(2, train)
    other = restore(Trainee(model, "backend.name=fsdp"), tmp_path)
    other.update()
    torch.testing.assert_close(other.weights(), torch.load(tmp_path / "expected.pt"), atol=1e-5, rtol=0)


def test_a_nan_on_one_rank_makes_all_skip_the_update(tiny):
    def train():
        trainee = Trainee(model, "backend.pp=2")
        before, factor = trainee.state(), torch.nan if trainee.job.ranks.rank == 3 else 1.0
        assert torch.tensor(trainee.update(lambda outputs, batch: weighted_logprobs(outputs, batch) * factor)).isnan()
        assert_identical(trainee.state(), before)
        assert trainee.update() == Trainee(model, "backend.pp=2").update()

    model = tiny()
    on_ranks(4, train)


def test_updates_far_below_bfloat16s_precision_add_up(tiny):
    def moved(dtype):
        trainee = Trainee(model, f"model.dtype={dtype}")
        before = trainee.state()
        for _ in range(5):
            trainee.update(lr=1e-6)
        state = trainee.state()
        return torch.cat([(state[name] - before[name]).flatten() for name in state if name.startswith("weights/")])

    def compare():
        assert torch.cosine_similarity(moved("float32"), moved("bfloat16"), dim=0) > 0.8

    model = tiny()
    on_ranks(1, compare)


def test_a_missing_or_misshapen_weight_stops_every_rank(tiny, tmp_path):
    base, name = shutil.copytree(tiny(), tmp_path / "base"), "model.layers.3.mlp.up_proj.weight"
    weights = load_file(base / "model.safetensors")

    def load(message):
        with pytest.raises(UserError, match=message):
            Trainee(base, "backend.pp=2")

    save_file(weights | {name: weights[name][1:]}, base / "model.safetensors")
    on_ranks(2, load, rf"{name} has the shape \(63, 32\)")
    save_file({key: weight for key, weight in weights.items() if key != name}, base / "model.safetensors")
    on_ranks(2, load, f"lacks the weight {name}")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [["model.dtype=bfloat16"], ["model.lora.rank=4"]])
def test_an_offload_frees_the_gpu_and_changes_nothing(tiny, settings):
    model = tiny("qwen3", hidden_size=512, intermediate_size=2048)
    Trainee(model, *settings).update()  # The libraries' workspaces stay allocated.
    kept = Trainee(model, *settings, reference=True)
    empty = torch.cuda.memory_allocated()
    moved = Trainee(model, *settings, reference=True)
    loaded = torch.cuda.memory_allocated()
    for _ in range(2):
        assert moved.update() == pytest.approx(kept.update(), rel=1e-4)
        expected = moved.weights()
        name, lent = next(moved.backend.weights())
        with moved.backend.offloaded():
            assert torch.cuda.memory_allocated() - empty < 0.05 * (loaded - empty)
            assert_identical(moved.weights(), expected)
            assert_identical(lent.cpu(), expected[name])
        assert_identical(moved.weights(), expected)
