"""The recipes and the names of the weights, at the released sizes. No weight is ever loaded."""

import json
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from relax_gemma4.testing import REAL_SIZES, gemma_tokenizer
from safetensors.torch import save_file
from transformers import Gemma4Config, Gemma4ForConditionalGeneration

from relax_core.cli import main
from relax_core.testing.tiny import tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gemma4")]
RECIPES = Path(__file__).parents[1] / "recipes"
VISION = {
    "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
    "num_key_value_heads": 16, "head_dim": 72, "standardize": True,
}  # fmt: skip


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A checkpoint's folder, with one number for each tensor."""

    @cache
    def write(size):
        folder, config = tmp_path_factory.mktemp(size), Gemma4Config(text_config=REAL_SIZES[size], vision_config=VISION)
        with torch.device("meta"):
            names = Gemma4ForConditionalGeneration(config).state_dict().keys() - {"lm_head.weight"}
        save_file({name: torch.zeros(1) for name in names}, folder / "model.safetensors")
        config.save_pretrained(folder)
        gemma_tokenizer().save_pretrained(folder)
        return folder, names

    return write


@pytest.fixture
def check(released, tmp_path):
    def run(recipe, *overrides):
        path, row = RECIPES / f"{recipe}.yaml", {"prompt": "1 + 1?", "label" if "grpo" in recipe else "completion": "2"}
        config = yaml.safe_load(path.read_text())
        pytest.importorskip(f"relax_{config['backend']['name']}")
        if config.get("engine", {}).get("name") == "sglang":
            overrides += (f"engine.command={sys.executable}",)  # A check starts no server.
        (tmp_path / "rows.jsonl").write_text(128 * (json.dumps(row) + "\n"))
        paths = [
            f"model.path={released(recipe[-3:])[0]}",
            f"data.path={tmp_path}/rows.jsonl",
            f"run.dir={tmp_path}/run",
        ]
        return main(["check", str(path), *paths, *overrides])

    return run


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_check_accepts_the_recipe(check, recipe):
    assert check(recipe) == 0


def test_an_adapter_that_servers_would_apply_to_the_keys_alone_is_refused(check, capsys):
    assert check("grpo-31b", "model.lora.rank=4", "weight_sync.name=adapter") == 2
    assert "layers.5.self_attn.k_proj, which makes the values too" in capsys.readouterr().err


def test_servers_are_not_asked_for_experts_that_they_cannot_report(check, released, capsys):
    experts = f"model.path={released('26b')[0]}"
    assert check("grpo-31b", experts) == 2
    assert "cannot report the experts" in capsys.readouterr().err
    assert check("grpo-31b", experts, "model.replay_routing=false") == 2
    assert "cannot update the routers" in capsys.readouterr().err
    assert check("grpo-31b", experts, "model.replay_routing=false", "model.lora.rank=8") == 0


def test_weights_go_to_servers_under_the_names_of_the_26b_checkpoint(released):
    folder, stored = released("26b")
    assert (len(stored), sum("vision" in name for name in stored)) == (1013, 356)
    model = tiny_job(folder).bridge.outline(str(folder))
    text = {name: weight for name, weight in model.network.named_parameters() if "vision" not in name}
    sent = {name: tuple(weight.shape) for name, weight in model.as_stored(text.items())}
    assert sent.keys() == {name for name in stored if "vision" not in name and not name.endswith("layer_scalar")}
    assert sent["model.language_model.layers.0.experts.gate_up_proj"] == (128, 1408, 2816)
    assert sent["model.language_model.layers.5.self_attn.k_proj.weight"] == (2 * 512, 2816)
    assert round(sum(weight.numel() for weight in text.values()) / 1e9, 1) == 25.2
