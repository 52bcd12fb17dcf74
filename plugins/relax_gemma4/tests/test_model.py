"""The bridge and the embedded engine against transformers. Neither needs a backend."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from relax_gemma4.testing import write_gemma
from transformers import Gemma4ForCausalLM, Gemma4ForConditionalGeneration, Gemma4VisionModel

from relax_core import UserError
from relax_core.interfaces.engine import Request
from relax_core.modeling.compiling import compile_blocks
from relax_core.modeling.heads import LOGITS_PER_CHUNK, LogProbHead
from relax_core.modeling.packing import MicroBatch
from relax_core.modeling.placement import place
from relax_core.modeling.scorer import Scorer
from relax_core.samples import Sample
from relax_core.testing.contracts import BridgeContract
from relax_core.testing.contracts.model import sample as sample_from
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job

pytestmark = pytest.mark.xdist_group("gemma4")
COMPILED = f"model.compile={torch.cuda.is_available()}"


def plain(folder):
    return Gemma4ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_logits(network, sample, *, marks_images=True):
    ids = torch.from_numpy(sample.ids).long()[None]
    names = sample.media[0][1].features if sample.media else ()
    inputs = {name: torch.cat([torch.from_numpy(media.features[name]) for _, media in sample.media]) for name in names}
    if sample.media and marks_images:
        inputs["mm_token_type_ids"] = (ids == network.config.image_token_id).long()
    return network(ids, use_cache=False, **inputs).logits[0, :-1][sample.trained[1:]]


def at_targets(logits, sample):
    return logits.log_softmax(-1).gather(1, torch.from_numpy(sample.ids[sample.trained]).long()[:, None])[:, 0]


def text_samples():
    """Longer than the window and than a kernel's block. Three share a prefix."""
    rng = np.random.default_rng(0)
    prompt, *tails = (rng.integers(0, VOCAB_SIZE, length, np.int32) for length in (70, 3, 90, 20, 30))
    sequences = [*(np.append(prompt, tail) for tail in tails[:3]), tails[3]]
    return [Sample(ids, np.arange(len(ids)) > 10) for ids in sequences]


def image_samples(job, folder):
    """A shared image, one that follows a fork in the forest, two side by side, and text alone."""
    rng, images = np.random.default_rng(0), []
    for index, shape in enumerate([(20, 30, 3), (50, 11, 3)]):
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(path := folder / f"{index}.png")
        images.append({"type": "image", "image": str(path)})
    rows = [
        ("Look: <|image|> One.", [0]), ("Look: <|image|> Two, and more.", [0]), ("Look at this <|image|> Three.", [1]),
        ("Look: <|image|><|image|> Four.", [1, 0]), ("Look: no image here.", []),
    ]  # fmt: skip
    samples = []
    for text, used in rows:
        ids = np.array(job.model.tokenizer.encode(text), np.int32)
        sample = Sample(ids, np.arange(len(ids)) >= len(ids) - 4)
        samples.append(job.model.media.expand(sample, [images[index] for index in used]))
    return samples


def assert_trains_like_transformers(job, samples):
    model, network = job.load_model(), plain(job.model_path)
    place(model, job.device, job.dtype)
    if job.compiles:
        compile_blocks(model)
    scorer = Scorer(model, LogProbHead(None), compiles=job.compiles)
    rows = scorer(MicroBatch(samples, job.device, packed=model.packs))["logp"].cpu()
    got = torch.cat([row[: sample.steps] for row, sample in zip(rows, samples, strict=True)])
    expected = torch.cat([at_targets(plain_logits(network, sample), sample) for sample in samples])
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    (got.mean() + expected.mean()).backward()
    for name, weight in model.network.named_parameters():
        if weight.requires_grad:
            gradient = network.get_parameter(name).grad
            assert (weight.grad.cpu() - gradient).norm() < 1e-4 * gradient.norm(), name
    return model


@pytest.mark.slow
class TestContract(BridgeContract):
    component, tolerance = "gemma4", 1e-4

    def write_checkpoint(self, folder):
        write_gemma(folder, "moe", sliding_window=5, attention_dropout=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["dense", "moe", "small"])
def test_packed_text_has_transformers_logprobs_and_gradients(gemma, form):
    assert assert_trains_like_transformers(tiny_job(gemma(form), [COMPILED]), text_samples()).packs


def test_each_chunk_of_the_head_is_capped(gemma, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 50 * 320)
    assert_trains_like_transformers(tiny_job(gemma()), text_samples())


def test_all_logits_equal_transformers_also_from_a_bfloat16_checkpoint(gemma):
    job, sample = tiny_job(gemma(dtype=torch.bfloat16)), text_samples()[1]
    inputs = MicroBatch([sample], torch.device("cpu"), packed=True).staged()
    place(model := job.load_model(), torch.device("cpu"), torch.float32)
    logits = model.logits(model.hidden(inputs.ids, inputs.positions, inputs.attention))[sample.trained[1:]]
    torch.testing.assert_close(logits, plain_logits(plain(job.model_path), sample), atol=1e-4, rtol=0)


def test_packed_samples_stay_apart_though_the_config_turns_the_cache_on(gemma):
    network, (first, *_, second) = plain(gemma()), text_samples()
    assert network.config.text_config.use_cache
    ids = torch.from_numpy(np.append(first.ids, second.ids)).long()[None]
    positions = torch.cat([torch.arange(len(sample.ids)) for sample in (first, second)])[None]
    cached, apart = (
        network.model.language_model(ids, position_ids=positions, **settings).last_hidden_state
        for settings in ({}, {"use_cache": False})
    )
    assert (cached - apart).abs().max() > 0.01
    assert_trains_like_transformers(tiny_job(gemma()), [first, second])


def test_text_builds_no_tower_and_still_has_the_checkpoints_weights(gemma, monkeypatch):
    name = "layers.0.mlp.up_proj.weight"
    stored = plain(folder := gemma()).model.language_model.get_parameter(name)
    assert not torch.equal(Gemma4ForCausalLM.from_pretrained(folder).model.get_parameter(name), stored)
    built = []
    monkeypatch.setattr(Gemma4VisionModel, "post_init", lambda tower: built.append(tower))
    network = tiny_job(folder).load_model().network
    assert torch.equal(network.model.language_model.get_parameter(name), stored)
    assert network.model.vision_tower is network.model.embed_vision is None
    assert all(weight.is_meta for tower in built for weight in tower.parameters())


@pytest.mark.parametrize(
    ("form", "window", "towers"),
    [pytest.param("dense", 9, True, marks=pytest.mark.gpu), ("moe", 100, False), ("small", 9, True)],
)
def test_packed_images_have_transformers_logprobs_and_gradients(gemma, tmp_path, form, window, towers):
    job = tiny_job(gemma(form, sliding_window=window), [f"bridge.train_towers={towers}", COMPILED])
    job.uses_media = True
    model = assert_trains_like_transformers(job, image_samples(job, tmp_path))
    assert {weight.requires_grad for weight in model.network.model.vision_tower.parameters()} == {towers}


def test_the_reference_for_images_is_not_the_causal_one(gemma, tmp_path):
    """transformers attends causally within an image, without a word, if it is not given mm_token_type_ids."""
    network, sample = plain(gemma()), image_samples(tiny_job(gemma()), tmp_path)[0]
    assert (plain_logits(network, sample) - plain_logits(network, sample, marks_images=False)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("form", "images"), [("dense", True), pytest.param("moe", False, marks=pytest.mark.gpu), ("small", False)]
)
def test_the_engine_samples_from_transformers_policy(gemma, tmp_path, form, images):
    job = tiny_job(gemma(form), [COMPILED, "engine.max_batch=8", "engine.cache_tokens=4096"])
    job.uses_media = images
    prompts = image_samples(job, tmp_path) if images else text_samples()
    with closing(job.component("engine", "embedded").start(job, 256)) as engine:
        replies = sample_from(engine, [Request(p.ids, 12, seed, media=p.media) for seed, p in enumerate(prompts)])
    network = plain(job.model_path)
    for prompt, reply in zip(prompts, replies, strict=True):
        # transformers would take a sampled placeholder for a slot.
        count = np.append(reply.ids >= VOCAB_SIZE, True).argmax()
        ids = np.append(prompt.ids, reply.ids[:count])
        whole = Sample(ids, np.arange(len(ids)) >= len(prompt.ids), media=prompt.media)
        expected = at_targets(plain_logits(network, whole)[:, : job.model.vocab_size], whole)
        np.testing.assert_allclose(reply.logprobs[:count], expected.detach(), atol=1e-4, rtol=0)


def test_what_it_cannot_run_is_refused_by_name(gemma):
    with pytest.raises(UserError, match="use_bidirectional_attention=all"):
        _ = tiny_job(gemma(use_bidirectional_attention="all")).model
    with pytest.raises(UserError, match="reads no audio"):
        tiny_job(gemma()).model.media.length(np.zeros(1, np.int32), [{"type": "audio", "audio": b""}])
