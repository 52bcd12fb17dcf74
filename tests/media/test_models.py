"""The trainer and the engine against transformers' own forward pass, one unpacked sample at a time."""

import pickle
from contextlib import closing

import numpy as np
import pytest
import torch
from peft import PeftModel

from relax_core.interfaces.engine import Request
from relax_core.modeling.heads import LogProbHead
from relax_core.testing.tiny_media import MEDIA_ARCHITECTURES

REPLIES = ([40, 41, 42, 43], [40, 77, 12])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start(model):
    return model.job.component("backend", "fsdp").start(model.job, LogProbHead(model.job.model.vocab_size))


def total(outputs, batch):
    return (outputs["logp"] * batch.mask).sum()


def replies_to(model, prompts, **options):
    starts = [model.sample(prompt) for prompt in prompts for _ in range(2)]
    requests = [Request(start.ids, 20, seed, media=start.media) for seed, start in enumerate(starts)]
    factory = model.job.build("engine", "embedded", options, key="engine")
    with closing(factory.start(model.job, 256)) as engine:
        with engine.paused():
            futures = engine.submit(requests)
        return [future.result(300) for future in futures]


def check_gradient(model, prompts, *, towers=False):
    groups = [[model.sample(prompt, reply) for reply in REPLIES] for prompt in prompts]
    network, backend = model.plain_network(), start(model)
    expected = [model.plain_logprobs(network, prompt, reply) for prompt in prompts for reply in REPLIES]
    torch.cat(expected).sum().backward()
    np.testing.assert_allclose(np.concatenate(backend.predict(groups, "logp")), torch.cat(expected).detach(), atol=2e-4)

    backend.accumulate(pickle.loads(pickle.dumps(backend.packing.balanced(groups))), total)
    trained = network if towers else torch.nn.ModuleList([network.get_decoder(), network.lm_head])
    plain = torch.cat([weight.grad.flatten() for weight in trained.parameters()])
    gradient = torch.cat([master.grad.flatten() for master in backend._layout.masters]).cpu()
    assert (gradient - plain).norm() / plain.norm() < 1e-4


def check_replies(model, prompts, **options):
    network = model.plain_network()
    placeholders = {media.ids[media.slots[0]] for prompt in prompts for _, media in model.sample(prompt).media}
    for index, reply in enumerate(replies_to(model, prompts, **options)):
        # transformers would take a sampled placeholder for a slot.
        ids = reply.ids[: next((at for at, token in enumerate(reply.ids) if token in placeholders), None)]
        with torch.no_grad():
            expected = model.plain_logprobs(network, prompts[index // 2], ids)
        np.testing.assert_allclose(reply.logprobs[: len(ids)], expected, atol=2e-4)


@pytest.mark.parametrize("kind", MEDIA_ARCHITECTURES)
def test_log_probs_and_the_gradient_equal_the_plain_ones(subject, prompts_for, kind):
    check_gradient(subject(kind), prompts_for(kind))


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_audio"])
def test_trained_towers_get_the_plain_gradient(subject, prompts_for, kind):
    model = subject(kind, "bridge.train_towers=true", "backend.micro_batch_tokens=120")
    check_gradient(model, prompts_for(kind), towers=True)


@pytest.mark.parametrize("kind", MEDIA_ARCHITECTURES)
def test_the_engine_samples_from_the_plain_model(subject, prompts_for, kind):
    check_replies(subject(kind), prompts_for(kind))


def test_a_reply_that_loses_its_cache_is_recomputed_with_its_media(subject, prompts_for):
    check_replies(subject(), prompts_for("qwen3_vl"), cache_tokens=256)


@needs_gpu
def test_compiled_blocks_and_graphs_give_the_same(subject, prompts_for):
    check_gradient(subject("qwen3_vl", "model.compile=true"), prompts_for("qwen3_vl"))
    check_replies(subject("qwen3_vl", "model.compile=true"), prompts_for("qwen3_vl"), max_batch=16)


def test_a_group_shares_its_prompt_and_each_image_is_encoded_once(subject, image):
    model, patches = subject(), []
    first, second = image(32, 32), image(32, 32, seed=1)
    prompts = [[first, "A"], [second, "A"], ["B", first]]
    backend = start(model)
    backend._model.network.model.visual.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))
    groups = [[model.sample(prompt, reply) for reply in REPLIES] for prompt in prompts]
    backend.predict(groups, "logp")
    assert patches == [2 * (32 // 4) ** 2]
    assert len(backend.packing.of(groups[0]).staged().media.rows) == (32 // 8) ** 2


def test_a_placeholder_in_a_reply_is_an_ordinary_token(subject, image):
    model, prompt = subject(), [image(24, 40), "What?"]
    start_of_reply = model.sample(prompt)
    [(_, media)] = start_of_reply.media
    # A reply that goes on from a sampled placeholder must score the same in the engine and in the trainer.
    ids = np.append(start_of_reply.ids, media.ids).astype(np.int32)
    with closing(model.job.component("engine", "embedded").start(model.job, 256)) as engine:
        reply = engine.submit([Request(ids, 5, 0, media=start_of_reply.media)])[0].result(60)
    start_of_reply.ids = np.append(ids, reply.ids)
    start_of_reply.trained = np.arange(len(ids) + 5) >= len(ids) - len(media.ids)
    [logprobs] = start(model).predict([[start_of_reply]], "logp")
    np.testing.assert_allclose(logprobs[-5:], reply.logprobs, atol=2e-4)


def test_a_sample_may_end_before_or_inside_its_media(subject, image):
    model = subject()
    whole = model.sample(["Look: ", image(24, 40), image(32, 32)], [40])
    whole.trained = np.arange(len(whole.ids)) > 0
    backend = start(model)
    [expected] = backend.predict([[whole]], "logp")
    for end in (4, whole.media[0][0] + 7, whole.media[1][0] + 1):
        whole.trained = (np.arange(len(whole.ids)) > 0) & (np.arange(len(whole.ids)) <= end)
        np.testing.assert_allclose(backend.predict([[whole]], "logp")[0], expected[:end], atol=2e-4)


def test_pixels_travel_in_the_compute_precision(subject, image):
    model, prompt = subject("qwen3_vl", "model.dtype=bfloat16"), [image(48, 24), "What?"]
    backend, sample = start(model), model.sample(prompt, REPLIES[0])
    [features] = backend.packing.of([sample]).staged().media.features
    assert torch.equal(features["pixel_values"].cpu(), model.plain_inputs(prompt)["pixel_values"].bfloat16())
    with torch.no_grad():
        expected = model.plain_logprobs(model.plain_network(), prompt, REPLIES[0])
    np.testing.assert_allclose(backend.predict([[sample]], "logp")[0], expected, atol=0.25)


@pytest.mark.parametrize("uses_media", [False, True])
def test_an_adapter_loads_onto_the_whole_model(subject, image, tmp_path, uses_media):
    model = subject("idefics3", "model.lora.rank=4")
    model.job.uses_media, prompt = uses_media, [image(20, 30), "What?"] if uses_media else ["Why?"]
    backend, group = start(model), [model.sample(prompt, REPLIES[0])]
    backend.accumulate(backend.packing.in_order([group]), total)
    backend.finish_gradient(1.0)
    backend.apply_gradient(1e-2)
    backend.export(tmp_path)
    with torch.no_grad():
        for network in (
            model.plain_network(tmp_path),
            PeftModel.from_pretrained(model.plain_network(), tmp_path / "adapter"),
        ):
            expected = model.plain_logprobs(network, prompt, REPLIES[0])
            np.testing.assert_allclose(backend.predict([group], "logp")[0], expected, atol=2e-4)


@pytest.mark.parametrize("kind", MEDIA_ARCHITECTURES)
def test_a_run_on_text_holds_no_tower_and_exports_the_whole_model(subject, prompts_for, tmp_path, kind):
    model = subject(kind)
    model.job.uses_media = False
    backend, before = start(model), model.plain_network()
    decoder = [*before.get_decoder().parameters(), *before.lm_head.parameters()]
    assert len(list(backend.weights())) == len(decoder)
    backend.accumulate(backend.packing.in_order([[model.sample(["Why?"], REPLIES[0])]]), total)
    backend.finish_gradient(1.0)
    backend.apply_gradient(1e-2)
    backend.export(tmp_path / "model")

    after, report = type(before).from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    changed = {id(old) for old, new in zip(before.parameters(), after.parameters(), strict=True) if (old != new).any()}
    assert changed == set(map(id, decoder))
    model.job.model.tokenizer.save_pretrained(tmp_path / "model")
    exported, prompt = type(model)(tmp_path / "model"), prompts_for(kind)[0]
    assert exported.sample(prompt).media[0][1].digest == model.sample(prompt).media[0][1].digest
