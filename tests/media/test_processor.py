import pickle

import numpy as np
import pytest
from PIL import Image

from relax_core import UserError
from relax_core.builtin.hf_frames import FramePatches
from relax_core.samples import Sample
from relax_core.testing.tiny_media import MEDIA_ARCHITECTURES


def slots(model, part):
    [(_, media)] = model.sample([part]).media
    return len(media.slots)


@pytest.mark.parametrize("kind", MEDIA_ARCHITECTURES)
def test_the_ids_are_those_of_the_models_own_processor(subject, prompts_for, kind):
    model = subject(kind)
    for prompt in prompts_for(kind):
        expected = model.plain_inputs(prompt)["input_ids"][0].tolist()
        sample = model.sample(prompt, [40, 41])
        assert sample.ids.tolist() == [*expected, 40, 41]
        assert sample.ids[sample.trained].tolist() == [40, 41]
        assert model.job.model.media.length(*model.unexpanded(prompt)) == len(expected)


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("limits", [[], ["data.max_pixels=600"], ["data.min_pixels=900", "data.max_pixels=1000"]])
def test_a_length_from_the_header_is_the_true_one(subject, image, kind, limits):
    model = subject(kind, *limits)
    for width, height in [*np.random.default_rng(0).integers(1, 90, (25, 2)), (1, 1), (3000, 2), (1, 250)]:
        prompt = [image(width, height)]
        assert model.job.model.media.length(*model.unexpanded(prompt)) == len(model.sample(prompt).ids)


def test_pixel_limits_decide_the_number_of_tokens(subject, image, video):
    per_token = 8 * 8
    assert slots(subject(), image(128, 128)) == 64 * 64 / per_token
    assert slots(subject("qwen3_vl", "data.max_pixels=16384"), image(128, 128)) == 16384 / per_token
    assert slots(subject("qwen3_vl", "data.max_pixels=64"), image(8, 8)) == 1
    assert slots(subject("qwen3_vl", "data.min_pixels=6400"), image(10, 10)) == 6400 / per_token
    assert slots(subject("qwen3_vl", "data.max_pixels=1024"), video(64, 64, 4)) == 2 * 1024 / per_token
    per_tile = 4
    assert slots(subject("idefics3"), image(10, 10)) == 5 * per_tile
    assert slots(subject("idefics3", "data.max_pixels=256"), image(100, 100)) == per_tile
    with pytest.raises(UserError, match="min_pixels is more than"):
        slots(subject("qwen3_vl", "data.min_pixels=100", "data.max_pixels=64"), image(8, 8))


def test_a_sample_is_never_expanded_twice(subject, image):
    model, part = subject(), image(32, 32)
    sample = model.sample([part, "What?"])
    assert model.job.model.media.expand(sample, [part]) is sample
    with pytest.raises(UserError, match="do not match"):
        model.job.model.media.expand(Sample(sample.ids, sample.trained), [part])


def test_a_placeholder_that_the_text_quotes_is_text(subject, image):
    model, part = subject(), image(32, 32)
    sample = model.sample([part, "What is <|image_pad|>?"])
    assert np.count_nonzero(sample.ids == model.job.model.tokenizer.vocab["<|image_pad|>"]) == slots(model, part)


def test_a_pickled_processor_keeps_its_limits(subject, image):
    model = subject("qwen3_vl", "data.max_pixels=256")
    ids, parts = model.unexpanded([image(64, 64)])
    assert pickle.loads(pickle.dumps(model.job.model.media)).length(ids, parts) == len(ids) - 1 + 4


def test_a_video_patch_holds_neighbouring_frames(subject):
    images = subject().job.model.media._processor.image_processor
    frames = [Image.new("RGB", (16, 16), (shade, 0, 255 - shade)) for shade in (0, 100, 200)]
    patches = FramePatches(images)([frames], size=dict(images.size))["pixel_values_videos"].reshape(2, 16, 3, 2, 16)
    for index, frame in enumerate([*frames, frames[-1]]):
        still = images(frame, return_tensors="np")["pixel_values"].reshape(16, 3, 2, 16)
        np.testing.assert_array_equal(patches[index // 2, :, :, index % 2], still[:, :, 0])


def test_a_sound_is_never_cut_silently(subject, sound):
    model = subject("qwen2_audio")
    assert slots(model, sound(0.001)) == 2
    with pytest.raises(UserError, match=r"lasts 1\.5 s, and the model hears at most 1 s"):
        slots(model, sound(1.5))
