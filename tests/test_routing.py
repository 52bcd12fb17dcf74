"""Routing replay with the embedded engine and FSDP."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM

from relax_core import RunError
from relax_core.builtin.hf_model import HfModel
from relax_core.builtin.rl.buffer import decoded, encoded
from relax_core.cli import main
from relax_core.interfaces.engine import Request
from relax_core.modeling.heads import LogProbHead
from relax_core.modeling.routing import Routing
from relax_core.samples import Sample
from relax_core.testing.routing import plain_experts, plain_logprobs, routed_groups
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job, write_tiny_model
from relax_core.trajectory import Trajectory, Verdict, share_history

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPT = np.random.default_rng(0).integers(0, VOCAB_SIZE, 25, np.int32)
REQUESTS = [
    Request(PROMPT[:length], 20, seed, stop_ids=frozenset(range(0, VOCAB_SIZE, 16)))
    for seed, length in enumerate([1, 1, 12, 12, 12, 25, 25, 25])
]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    settings = {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True}
    return write_tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **settings)


def replaying(model, *overrides):
    job = tiny_job(model, ["optim.max_grad_norm=1e9", *overrides])
    job.replays_routing = True
    return job


def sampled(job, requests):
    with closing(job.component("engine", "embedded").start(job, 64)) as engine:
        return [future.result(300) for future in engine.submit(requests)]


def backend_of(job, reference=False):
    return job.component("backend", "fsdp").start(job, LogProbHead(VOCAB_SIZE), reference=reference)


def trajectory_of(request, completion):
    prompt = Sample(request.prompt, np.zeros(len(request.prompt), bool))
    return Trajectory.of(0, 0, prompt, completion, Verdict({}))


def assert_recorded(model, completions):
    network = AutoModelForCausalLM.from_pretrained(model)
    for request, done in zip(REQUESTS, completions, strict=True):
        expected = plain_experts(network, np.append(request.prompt, done.ids)[:-1], top_k=2)
        np.testing.assert_array_equal(np.sort(done.experts), np.sort(expected))


def gradient_error(backend, model, groups):
    network = AutoModelForCausalLM.from_pretrained(model)
    for sample in (sample for group in groups for sample in group):
        (plain_logprobs(network, sample) @ torch.from_numpy(sample.signals["weight"])).backward()
    backend.accumulate(
        backend.packing.in_order(groups), lambda out, batch: (out["logp"] * batch.signals["weight"]).sum()
    )
    gradient = torch.cat([master.grad.flatten() for master in backend._layout.masters]).cpu()
    expected = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
    return (gradient - expected).norm() / expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("limit", ["engine.max_batch=3", "engine.cache_tokens=64"])
def test_the_engine_gives_each_tokens_experts_even_if_it_is_preempted(moe, limit):
    assert_recorded(moe, sampled(replaying(moe, limit), REQUESTS))


def test_a_model_that_does_not_pack_records_and_replays(tmp_path):
    model = write_tiny_model(tmp_path, "qwen3_moe", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    job = replaying(model)
    assert not job.load_model().packs
    assert_recorded(model, sampled(job, REQUESTS))
    assert gradient_error(backend_of(job), model, routed_groups(job.model.experts)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["backend.micro_batch_tokens=2048", "backend.micro_batch_tokens=1"])
def test_the_gradient_is_that_of_the_given_experts_when_packed_or_recomputed(moe, setting):
    job = replaying(moe, setting)
    assert gradient_error(backend_of(job), moe, routed_groups(job.model.experts)) < 1e-4


def test_without_replay_that_gradient_is_another(moe):
    job = tiny_job(moe)
    assert gradient_error(backend_of(job), moe, routed_groups(job.model.experts)) > 0.1


def test_a_prefix_is_shared_exactly_as_far_as_its_experts_are(moe):
    packing = backend_of(replaying(moe)).packing
    experts = np.tile(np.uint8([0, 1]), (299, 2, 1))
    first = Sample(np.resize(PROMPT, 300), np.arange(300) > 280, experts=experts)
    other = replace(first, experts=np.where(np.arange(299)[:, None, None] == 170, np.uint8([0, 2]), experts))
    sizes = [packing.of([first, second]).forest.size for second in (first, other)]
    assert sizes == [299, 299 + 299 - 170]


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_chooses_its_own_experts(moe, rank):
    job, network = replaying(moe, f"model.lora.rank={rank}"), AutoModelForCausalLM.from_pretrained(moe)
    backend, seen = backend_of(job, reference=True), []
    backend.observe(backend.packing.in_order(routed_groups(job.model.experts)), lambda *both: seen.append(both))
    ((outputs, batch),) = seen
    for row, sample in enumerate(batch.samples):
        for name, routed in (("logp", sample), ("reference/logp", replace(sample, experts=None))):
            found = outputs[name][row, : sample.steps].cpu()
            torch.testing.assert_close(found, plain_logprobs(network, routed), atol=1e-4, rtol=0)


def test_blocks_that_replay_still_share_their_compiled_code(tiny):
    job, counter = replaying(tiny("qwen3_moe")), CompileCounter()
    model = job.load_model().bfloat16()
    Routing(model, job.model.experts).replay(None, torch.arange(9))
    for block in model.blocks():
        torch.compile(block.mlp, backend=counter, fullgraph=True)(torch.ones(1, 9, 32, dtype=torch.bfloat16))
    assert counter.frame_count == 1


def test_later_turns_pack_onto_earlier_ones_and_keep_their_own_replies_experts(moe):
    job, first = replaying(moe), Request(PROMPT[:9], 8, 0)
    (reply,) = sampled(job, [first])
    second = Request(np.concatenate([first.prompt, reply.ids, PROMPT[:5]]), 8, 1)
    (again,) = sampled(job, [second])
    # The engine reads the first turn again, and rounds a token of it to other experts.
    again.experts[3] = (again.experts[3] + 1) % 4
    turns = [trajectory_of(first, reply), trajectory_of(second, again)]
    share_history(turns)
    backend, samples = backend_of(job), [turn.sample for turn in turns]
    assert backend.packing.of(samples).forest.size == len(samples[1].ids) - 1
    for logprobs, done in zip(backend.predict([samples], "logp"), (reply, again), strict=True):
        np.testing.assert_allclose(logprobs, done.logprobs, atol=1e-4)


def test_experts_survive_a_checkpoint_and_a_wrong_count_is_an_error(moe):
    (done,) = sampled(replaying(moe), REQUESTS[-1:])
    np.testing.assert_array_equal(decoded(encoded(done)).experts, done.experts, strict=True)
    with pytest.raises(RunError, match="experts of"):
        trajectory_of(REQUESTS[-1], replace(done, experts=done.experts[1:]))


def test_a_run_replays_unless_told_not_to(train, moe):
    """Replies are a step old, so the trainer's routers have moved on."""
    settings = [f"model.path={moe}", "rollout.staleness=1", "run.steps=2", "run.deterministic=true"]
    replayed, free = (train(*settings, f"model.replay_routing={on}") for on in ("true", "false"))
    assert replayed.metrics[0]["grad_norm"] == pytest.approx(free.metrics[0]["grad_norm"], rel=1e-4)
    assert replayed.metrics[1]["logprob_gap"] < free.metrics[1]["logprob_gap"]


@pytest.mark.long
def test_sharded_ranks_replay_as_one_does(train, moe):
    settings = [f"model.path={moe}", "rollout.staleness=1", "run.steps=2", "optim.lr=1e-3"]
    one, two = (train(*settings, ranks=ranks) for ranks in (1, 2))
    for name in ("grad_norm", "logprob_gap"):
        assert two.series(name) == pytest.approx(one.series(name), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {}),
        ("gpt_oss", {"num_local_experts": 8, "rope_parameters": None}),
        ("glm4_moe", {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "moe_intermediate_size": 16}),
    ],
)
def test_other_routers_record_and_replay(tiny, kind, settings):
    job, ids = replaying(tiny(kind, **settings)), torch.from_numpy(PROMPT).long()[None]
    network = AutoModelForCausalLM.from_pretrained(job.model_path)
    expected, routing = (
        network(ids).logits,
        Routing(HfModel(network, packs=False, separate_head=False), job.model.experts),
    )
    torch.testing.assert_close(network(ids).logits, expected)
    chosen = routing.chosen().short()
    routing.replay(chosen, ids)
    torch.testing.assert_close(network(ids).logits, expected)
    routing.replay((chosen + 1) % job.model.experts.count, ids)
    assert (network(ids).logits - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.lora.rank=4", "model.lora.targets=[qproj]"], "no linear layer qproj. Did you mean q_proj"),
        (["engine.cache_tokens=8"], "Raise engine.cache_tokens"),
    ],
)
def test_a_check_refuses_these_with_no_weights_loaded(run_settings, capsys, settings, message):
    assert main(["check", *run_settings, *settings]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@needs_gpu
def test_graphs_are_captured_once_for_shared_weights(tiny, monkeypatch):
    captures, begin = [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: captures.append(begin(*a, **k)))
    job = tiny_job(tiny(), ["engine.max_batch=4"])
    with closing(job.component("engine", "embedded").start(job, 64)) as engine:
        with engine.paused():
            engine.load_weights(backend_of(job).weights(), 0, share=True)
        engine.submit(REQUESTS[:1])[0].result(300)
    assert len(captures) == 1


@pytest.mark.gpu
@needs_gpu
def test_compiled_blocks_and_graphs_record_and_replay(moe):
    job = replaying(moe, "model.compile=true", "model.dtype=bfloat16", "backend.micro_batch_tokens=512")
    network, completions = AutoModelForCausalLM.from_pretrained(moe), sampled(job, REQUESTS)
    for request, done in zip(REQUESTS, completions, strict=True):
        expected = plain_logprobs(network, trajectory_of(request, done).sample).detach().numpy()
        assert np.abs(expected - done.logprobs).mean() < 0.1
    assert gradient_error(backend_of(job), moe, routed_groups(job.model.experts)) < 0.2
