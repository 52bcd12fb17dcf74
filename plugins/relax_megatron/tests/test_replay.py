"""Routing replay against transformers with its routers overridden."""

from dataclasses import replace

import numpy as np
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


def test_a_rank_whose_experts_get_no_token_keeps_step(tiny):
    samples = [sample for group in GROUPS for sample in group]
    first_two = np.tile(np.uint8([0, 1]), (1, 4, 1))
    groups = [[replace(s, experts=first_two.repeat(len(s.ids) - 1, 0)) for s in samples[i::2]] for i in range(2)]

    def run():
        trainee = Trainee(model, "backend.ep=2", groups=groups)
        assert trainee.update() == pytest.approx(plain.norms[0], rel=1e-4)
        moments = trainee.state()["exp_avg/model.layers.0.mlp.experts.down_proj"]
        assert moments.flatten(1).any(1).tolist() == [True, True, False, False]

    plain = PlainReplay(model := tiny("qwen3_moe"), groups=groups)
    on_ranks(2, run)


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
