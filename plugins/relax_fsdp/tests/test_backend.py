from functools import cache

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from relax_core import UserError
from relax_core.modeling import heads
from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Sample
from relax_core.testing.tiny import ARCHITECTURES, VOCAB_SIZE, tiny_job, write_tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda kind="llama", **settings: write_tiny_model(tmp_path_factory.mktemp(kind), kind, **settings))


def start(model, *overrides, reference=False):
    job = tiny_job(model, ["optim.max_grad_norm=1e9", *overrides])
    return job.component("backend", "fsdp").start(job, LogProbHead(VOCAB_SIZE, TEMPERATURE), reference=reference)


def make_groups():
    """Uneven groups that share a system prompt, with repeated replies and untrained tokens in mid-reply."""
    rng = np.random.default_rng(0)
    system, groups = rng.integers(0, VOCAB_SIZE, 6), []
    for lengths in ([3, 17, 1, 40], [9, 9, 2], [130]):
        prompt = np.append(system, rng.integers(0, VOCAB_SIZE, rng.integers(1, 12)))
        replies = [rng.integers(0, VOCAB_SIZE, length) for length in lengths]
        groups.append([])
        for reply in [*replies, replies[0]]:
            trained = np.append(np.zeros(len(prompt), bool), np.arange(len(reply)) % 7 != 5)
            weight = rng.normal(size=trained.sum()).astype(np.float32)
            groups[-1].append(Sample(np.append(prompt, reply).astype(np.int32), trained, {"weight": weight}))
    return groups


GROUPS = make_groups()
SAMPLES = [sample for group in GROUPS for sample in group]


def objective(outputs, batch):
    return (outputs["logp"] * batch.signals["weight"]).sum()


def plain_logprobs(network, sample):
    ids = torch.from_numpy(sample.ids).long()
    logprobs = (network(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[sample.trained[1:], 0]


def plain_gradient(model):
    network = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    for sample in SAMPLES:
        (plain_logprobs(network, sample) @ torch.from_numpy(sample.signals["weight"])).backward()
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


def gradient_error(backend, model):
    backend.accumulate(backend.packing.in_order(GROUPS), objective)
    expected = plain_gradient(model)
    norm = backend.finish_gradient(1.0)
    gradient = torch.cat([master.grad.flatten() for master in backend._layout.masters]).cpu()
    assert norm == pytest.approx(gradient.norm().item(), rel=1e-4)
    return (gradient - expected).norm() / expected.norm()


def update(backend, lr=1e-2):
    backend.accumulate(backend.packing.in_order(GROUPS), objective)
    norm = backend.finish_gradient(1.0)
    backend.apply_gradient(lr)
    return norm


def snapshot(backend):
    return {name: tensor.cpu().clone() for name, tensor in backend.weights()}


def assert_predicts_like(backend, network):
    with torch.no_grad():
        for sample, logprobs in zip(SAMPLES, backend.predict(GROUPS, "logp"), strict=True):
            np.testing.assert_allclose(logprobs, plain_logprobs(network, sample), atol=2e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_packed_shared_gradient_equals_the_plain_one(tiny, kind):
    assert gradient_error(start(tiny(kind)), tiny(kind)) < 1e-4


@pytest.mark.parametrize(
    "setting",
    ["backend.micro_batch_tokens=1", "backend.micro_batch_tokens=60", "backend.activation_checkpointing=true"],
)
def test_micro_batches_chunks_and_recomputation_do_not_change_the_gradient(tiny, setting, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", dict.fromkeys(["cpu", "cuda"], 10 * VOCAB_SIZE))
    monkeypatch.setattr(heads, "KEPT_SHARE", 0)
    assert gradient_error(start(tiny(), setting), tiny()) < 1e-4


@needs_gpu
@pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("qwen3", "float32", 1e-4), ("qwen3_moe", "bfloat16", 0.4)])
def test_compiled_blocks_give_the_same_gradient(tiny, kind, dtype, tolerance):
    backend = start(tiny(kind), "model.compile=true", f"model.dtype={dtype}", "backend.micro_batch_tokens=100")
    assert gradient_error(backend, tiny(kind)) < tolerance


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_sample_does_not_feel_its_neighbours(tiny, kind):
    backend = start(tiny(kind))
    together = backend.predict(GROUPS, "logp")
    for sample, logprobs in zip(SAMPLES, together, strict=True):
        np.testing.assert_allclose(backend.predict([[sample]], "logp")[0], logprobs, atol=1e-4)


def test_dropout_is_off(tiny):
    model = tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    assert gradient_error(start(model), model) < 1e-4


def test_updates_equal_plain_adamw_with_clipping(tiny):
    backend = start(tiny(), "optim.max_grad_norm=1", "optim.weight_decay=0.1")
    network = AutoModelForCausalLM.from_pretrained(tiny())
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, weight_decay=0.1)
    for _ in range(3):
        sum(plain_logprobs(network, s) @ torch.from_numpy(s.signals["weight"]) for s in SAMPLES).backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert update(backend, 1e-4) == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(snapshot(backend), dict(network.named_parameters()), atol=2e-5, rtol=0)


def test_updates_far_below_bfloat16s_precision_add_up(tiny):
    moves = []
    for dtype in ("float32", "bfloat16"):
        backend = start(tiny(), f"model.dtype={dtype}")
        before = torch.cat([master.detach().flatten() for master in backend._layout.masters])
        for _ in range(100):
            backend.accumulate(backend.packing.in_order(GROUPS[1:2]), objective)
            backend.finish_gradient(1.0)
            backend.apply_gradient(1e-6)
        moves.append(torch.cat([master.detach().flatten() for master in backend._layout.masters]) - before)
        assert {t.dtype for state in backend._optimizer.state.values() for t in state.values()} == {torch.float32}
    assert moves[1].norm().item() == pytest.approx(moves[0].norm().item(), rel=0.05)
    assert torch.cosine_similarity(*moves, dim=0) > 0.9


def test_a_nan_gradient_touches_neither_weights_nor_moments(tiny):
    poisoned, clean = start(tiny()), start(tiny())
    poisoned.accumulate(poisoned.packing.in_order(GROUPS), lambda outputs, batch: objective(outputs, batch) * torch.nan)
    assert np.isnan(poisoned.finish_gradient(1.0))
    poisoned.apply_gradient(1e-2)
    update(poisoned), update(clean)
    torch.testing.assert_close(snapshot(poisoned), snapshot(clean), atol=0, rtol=0)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_stays_the_starting_model(tiny, rank):
    backend = start(tiny(), f"model.lora.rank={rank}", reference=True)
    seen = []

    def watch(outputs, batch):
        seen.append([outputs[name].detach()[batch.mask] for name in ("logp", "reference/logp")])
        return objective(outputs, batch)

    for _ in range(2):
        backend.accumulate(backend.packing.in_order(GROUPS), watch)
        backend.finish_gradient(1.0)
        backend.apply_gradient(1e-2)
    (first, first_reference), (second, second_reference) = seen
    torch.testing.assert_close(first_reference, first)
    torch.testing.assert_close(second_reference, first)
    assert (second - first).abs().mean() > 0.01


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("rank", [0, 4])
def test_the_export_gives_the_trained_logprobs(tiny, tmp_path, kind, rank):
    backend = start(tiny(kind), f"model.lora.rank={rank}", "model.lora.alpha=12")
    update(backend)
    backend.export(tmp_path)
    network, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_predicts_like(backend, network)
    if rank:
        base = AutoModelForCausalLM.from_pretrained(tiny(kind))
        assert_predicts_like(backend, PeftModel.from_pretrained(base, tmp_path / "adapter"))


def test_merging_adapters_never_moves_the_base(tiny):
    backend = start(tiny(), "model.lora.rank=4", "model.lora.targets=[q_proj]", "model.dtype=bfloat16")
    before = snapshot(backend)
    update(backend)
    first = snapshot(backend)
    for _ in range(100):
        last = snapshot(backend)
    assert all(torch.equal(first[name], last[name]) for name in before)
    changed = {name for name in before if not torch.equal(before[name], last[name])}
    assert changed == {name for name in before if "q_proj" in name}


def test_an_unknown_lora_target_is_named(tiny):
    with pytest.raises(UserError, match=r"no linear layer qproj\. Did you mean q_proj"):
        start(tiny(), "model.lora.rank=4", "model.lora.targets=[qproj]")
