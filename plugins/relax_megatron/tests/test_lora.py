"""Adapters against peft's."""

import numpy as np
import pytest
import torch
from relax_megatron.testing import STEPS, PlainRun, Trainee, on_ranks, plain_logprobs, weighted_logprobs
from transformers import AutoModelForCausalLM

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
LORA = ["model.lora.rank=3", "model.lora.alpha=12"]


@pytest.mark.parametrize(
    ("kind", "targets", "ranks", "layout"),
    [
        ("qwen3", "[]", 1, []),
        pytest.param("qwen3_moe", "[experts]", 1, [], marks=pytest.mark.gpu),
        ("llama", "[]", 4, ["backend.tp=2", "backend.pp=2"]),
        ("qwen3_moe", "[q_proj,v_proj,experts]", 4, ["backend.tp=4", "backend.ep=2"]),
    ],
)
def test_adapters_train_and_export_like_pefts(tiny, tmp_path, kind, targets, ranks, layout):
    peft = pytest.importorskip("peft")
    model, settings = tiny(kind), [*LORA, f"model.lora.targets={targets}"]
    on_ranks(1, lambda: Trainee(model, *settings).backend.export(tmp_path / "start"))
    base = AutoModelForCausalLM.from_pretrained(model)
    plain = PlainRun(model, peft.PeftModel.from_pretrained(base, tmp_path / "start" / "adapter", is_trainable=True))
    adapter = peft.get_peft_model_state_dict(plain.network)

    def train():
        trainee = Trainee(model, *settings, *layout)
        np.testing.assert_allclose([trainee.update() for _ in range(STEPS)], plain.norms, rtol=1e-4)
        sent = {name: tensor.cpu() for name, tensor in trainee.backend.adapter()}
        torch.testing.assert_close(sent, adapter, atol=1e-4, rtol=0)
        torch.testing.assert_close(trainee.weights(), merged, atol=1e-4, rtol=0)
        trainee.backend.export(tmp_path / "end")

    sample = plain.groups[0][1]
    expected = plain.logprobs(sample).detach()
    merged = dict(plain.network.merge_and_unload().named_parameters())
    on_ranks(ranks, train)
    for network in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "end"),
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "end" / "adapter"),
    ):
        torch.testing.assert_close(plain_logprobs(network, sample), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [[], LORA])
def test_the_reference_stays_the_starting_model(tiny, settings):
    model, seen = tiny(), []

    def watch(outputs, batch):
        seen.append([outputs[name].detach()[batch.mask] for name in ("logp", "reference/logp")])
        return weighted_logprobs(outputs, batch)

    def train():
        trainee = Trainee(model, *settings, reference=True)
        for _ in range(2):
            trainee.update(watch, lr=0.01)
        (first, first_reference), (second, second_reference) = seen
        torch.testing.assert_close(first_reference, first)
        torch.testing.assert_close(second_reference, first)
        assert (second - first).abs().mean() > 0.01

    on_ranks(1, train)
