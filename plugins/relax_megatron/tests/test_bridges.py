"""Variants of the architectures, and a bridge that another package adds."""

from pathlib import Path

import pytest
from relax_megatron.testing import PlainRun, on_ranks, write_model
from transformers import AutoModelForCausalLM

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ],
)
def test_a_variant_trains_like_transformers(tmp_path, kind, settings):
    on_ranks(1, PlainRun(write_model(tmp_path, kind, **settings)).check)


def test_another_package_adds_a_bridge_with_its_own_layer(tmp_path, monkeypatch):
    (record := tmp_path / "site" / "outside-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[relax]\noutside = outside_plugin\n")
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.syspath_prepend(Path(__file__).with_name("outside"))
    model = write_model(
        tmp_path / "model", "gemma4_text", layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=5,
        global_head_dim=32, final_logit_softcapping=4.0, hidden_size_per_layer_input=0, initializer_range=0.1,
    )  # fmt: skip
    plain = PlainRun(model)

    def train(*layout):
        plain.check(*layout).backend.export(tmp_path / "out")

    on_ranks(1, train)
    on_ranks(4, train, "backend.tp=2", "backend.pp=2")
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())
