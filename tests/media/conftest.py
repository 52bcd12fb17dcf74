from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoConfig, AutoModelForMultimodalLM

from relax_core.builtin.hf_processor import without_video
from relax_core.data.chat import prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.samples import Sample
from relax_core.testing.tiny import tiny_job
from relax_core.testing.tiny_media import write_tiny_media_model


@pytest.fixture(scope="session")
def tiny_media(tmp_path_factory):
    """The folder of a tiny checkpoint. Tests must not change it."""
    return cache(lambda kind="qwen3_vl": write_tiny_media_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def image(tmp_path):
    """A part with a picture of noise."""

    def write(width, height, seed=0):
        path = tmp_path / f"{width}x{height}-{seed}.png"
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
        return {"type": "image", "image": str(path)}

    return write


@pytest.fixture
def video(image):
    def write(width, height, frames):
        return {"type": "video", "video": [image(width, height, seed)["image"] for seed in range(frames)]}

    return write


@pytest.fixture
def sound(tmp_path):
    def write(seconds, seed=0, rate=16000, channels=1):
        path = tmp_path / f"{seconds}-{seed}-{rate}.wav"
        noise = np.random.default_rng(seed).uniform(-0.5, 0.5, (int(seconds * rate), channels))
        pytest.importorskip("soxr")
        pytest.importorskip("soundfile").write(path, noise, rate)
        return {"type": "audio", "audio": str(path)}

    return write


class Subject:
    """A model as Relax runs it, beside the same model as plain transformers does."""

    def __init__(self, folder, *overrides):
        self.folder = folder
        self.job = tiny_job(folder, ["optim.max_grad_norm=1e9", *overrides])
        self.job.uses_media = True

    def conversation(self, content):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        return Conversation([{"role": "user", "content": parts}])

    def unexpanded(self, content):
        conversation = self.conversation(content)
        return prompt_ids(self.job.model.tokenizer, conversation, templated=True), conversation.media

    def sample(self, content, reply=()):
        prompt, parts = self.unexpanded(content)
        ids = np.append(prompt, reply).astype(np.int32)
        return self.job.model.media.expand(Sample(ids, np.arange(len(ids)) >= len(prompt)), parts)

    def plain_network(self, folder=None):
        return AutoModelForMultimodalLM.from_pretrained(folder or self.folder, attn_implementation="eager")

    def plain_inputs(self, content):
        """The whole prompt through the model's own processor."""
        config, conversation = AutoConfig.from_pretrained(self.folder), self.conversation(content)
        processor = without_video(PROCESSOR_MAPPING[type(config)]).from_pretrained(self.folder)
        inputs = {}
        for part in conversation.media:
            if part["type"] == "image":
                inputs.setdefault("images", []).append(Image.open(part["image"]))
            elif part["type"] == "audio":
                inputs.setdefault("audio", []).append(pytest.importorskip("soundfile").read(part["audio"])[0])
            else:
                processor.video_processor = self.job.model.media._processor.video_processor
                inputs.setdefault("videos", []).append([Image.open(frame) for frame in part["video"]])
                inputs["size"] = dict(processor.image_processor.size)
        text = processor.apply_chat_template(conversation.messages, add_generation_prompt=True)
        return dict(processor(text=[text], return_tensors="pt", **inputs))

    def plain_logprobs(self, network, content, reply):
        inputs, reply = self.plain_inputs(content), torch.tensor(reply).long()[None]
        for name, more in {"input_ids": reply, "attention_mask": 1, "mm_token_type_ids": 0}.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(reply) + more], 1)
        logits = network(**inputs, use_cache=False).logits[0, -1 - reply.numel() : -1]
        return logits.log_softmax(-1).gather(1, reply.T)[:, 0]


@pytest.fixture
def subject(tiny_media):
    return lambda kind="qwen3_vl", *overrides: Subject(tiny_media(kind), *overrides)


@pytest.fixture
def prompts_for(image, video, sound):
    """Prompts that differ only in their media, repeat a part, hold several, or hold none."""

    def build(kind):
        if kind == "qwen2_audio":
            first, same_size, other = sound(0.5), sound(0.5, seed=1), sound(0.93)
        else:
            first, same_size, other = image(48, 24), image(48, 24, seed=1), image(32, 56)
        prompts = [[first, "What?"], [same_size, "What?"], ["Is ", other, " like ", first, other, "?"], ["Why?"]]
        return [*prompts, [video(24, 32, 3), first, "When?"]] if kind.startswith("qwen3") else prompts

    return build
