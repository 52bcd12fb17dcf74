"""Megatron's layouts against transformers, on real processes."""

import numpy as np
import pytest
import torch
from transformers import Gemma4ForConditionalGeneration

from relax_core import UserError
from relax_core.testing.tiny import tiny_job

testing = pytest.importorskip("relax_megatron.testing")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gemma4")]


def text_only(folder):
    network = Gemma4ForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    network.model.vision_tower = network.model.embed_vision = None
    return network


class Plain(testing.PlainRun):
    def logprobs(self, sample):
        """The harness leaves out the head's padding rows."""
        ids = torch.from_numpy(sample.ids).long()
        logits = self.network(ids[None], use_cache=False).logits[0, :-1, : testing.VOCAB_SIZE]
        return (logits / testing.TEMPERATURE).log_softmax(-1).gather(1, ids[1:, None])[sample.trained[1:], 0]

    def check(self, *overrides):
        """Holds each gradient ten times closer than the harness does."""
        state = super().check(*overrides).state()
        assert max((state[f"exp_avg/{name}"] - m).norm() / m.norm() for name, m in self._moments.items()) < 1e-4


@pytest.fixture(scope="module")
def plain(gemma):
    return {form: Plain(gemma(form), text_only(gemma(form))) for form in ("dense", "moe")}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("form", "ranks", "settings"),
    [
        pytest.param("dense", 1, "", marks=pytest.mark.gpu),
        pytest.param("moe", 1, "activation_checkpointing=true", marks=pytest.mark.gpu),
        ("dense", 4, "tp=4"),  # more ranks than the global layers have key heads
        ("dense", 2, "pp=2 interleave=2"),
        ("moe", 4, "tp=2 cp=2 ep=4"),
        long("dense", 2, "tp=2"),
        long("dense", 4, "cp=4"),
        long("dense", 4, "pp=4"),
        long("moe", 4, "pp=2 ep=2"),
        long("moe", 4, "tp=4 ep=2"),
        long("moe", 8, "tp=2 cp=2 pp=2 ep=2"),
    ],
)
def test_a_layout_trains_like_transformers(plain, form, ranks, settings):
    options = [f"backend.{setting}" for setting in f"micro_batch_tokens=100 {settings}".split()]
    testing.on_ranks(ranks, plain[form].check, f"model.compile={torch.cuda.is_available()}", *options)


@pytest.mark.parametrize(
    ("targets", "ranks", "layout"), [("[]", 4, ["backend.tp=4"]), long("[k_proj,experts]", 2, ["backend.ep=2"])]
)
def test_adapters_train_like_pefts(gemma, tmp_path, targets, ranks, layout):
    peft = pytest.importorskip("peft")
    model, settings = gemma("moe"), ["model.lora.rank=3", f"model.lora.targets={targets}"]
    testing.on_ranks(1, lambda: testing.Trainee(model, *settings).backend.export(tmp_path))
    plain = Plain(model, peft.PeftModel.from_pretrained(text_only(model), tmp_path / "adapter", is_trainable=True))
    merged = dict(plain.network.merge_and_unload().named_parameters())

    def train():
        trainee = testing.Trainee(model, *settings, *layout)
        np.testing.assert_allclose([trainee.update() for _ in plain.norms], plain.norms, rtol=1e-4)
        torch.testing.assert_close(trainee.weights(), merged, atol=1e-4, rtol=0)

    testing.on_ranks(ranks, train)


@pytest.mark.parametrize(
    "settings", [{"hidden_size_per_layer_input": 8}, {"num_kv_shared_layers": 2}, {"hidden_activation": "relu"}]
)
def test_a_variant_that_it_cannot_run_is_refused_by_name(gemma, settings):
    job = tiny_job(gemma(vocab_size_per_layer_input=320, **settings), ["backend.name=megatron"])
    with pytest.raises(UserError, match=next(iter(settings))):
        _ = job.backend
