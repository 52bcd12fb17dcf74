"""Routing replay against transformers with its routers overridden."""

from dataclasses import replace

import pytest
import torch
from relax_megatron.testing import TEMPERATURE, PlainRun, Trainee, on_ranks, write_model
from transformers import AutoModelForCausalLM

from relax_core.interfaces.bridge import Experts
from relax_core.testing.routing import plain_logprobs, routed_groups

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
GROUPS = routed_groups(Experts(layers=(0, 2, 3), top_k=2, count=4))


class PlainReplay(PlainRun):
    def logprobs(self, sample):
        return plain_logprobs(self.network, sample, TEMPERATURE)


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """Its second layer is dense, so a layer's number is not its column."""
    model = write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[1], norm_topk_prob=True)
    return PlainReplay(model, groups=GROUPS)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, "", marks=pytest.mark.gpu),
        (4, "tp=2 cp=2 ep=4 micro_batch_tokens=999"),
        (4, "pp=2 interleave=2 ep=2 activation_checkpointing=true"),
        pytest.param(8, "tp=2 cp=2 pp=2 ep=2", marks=pytest.mark.long),
    ],
)
def test_a_layout_trains_through_the_given_experts(replayed, ranks, settings):
    on_ranks(ranks, replayed.check, *(f"backend.{one}" for one in ["micro_batch_tokens=30", *settings.split()]))


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_chooses_its_own_experts(tiny, rank):
    """Also with weights that are not normalised over the chosen experts."""
    model, groups = tiny("qwen3_moe"), routed_groups(Experts(layers=(0, 1, 2, 3), top_k=2, count=4))
    network, seen = AutoModelForCausalLM.from_pretrained(model), []

    def run():
        backend = Trainee(model, f"model.lora.rank={rank}", reference=True, groups=groups).backend
        backend.observe(backend.packing.in_order(groups), lambda *both: seen.append(both))
        ((outputs, batch),) = seen
        for row, sample in enumerate(batch.samples):
            for name, routed in (("logp", sample), ("reference/logp", replace(sample, experts=None))):
                expected = plain_logprobs(network, routed, TEMPERATURE)
                torch.testing.assert_close(outputs[name][row, : sample.steps].cpu(), expected, atol=1e-4, rtol=0)

    on_ranks(1, run)
