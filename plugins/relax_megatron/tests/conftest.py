import json
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from relax_megatron.testing import PlainRun, write_model
from transformers import AutoConfig, AutoModelForMultimodalLM

from relax_core.data.chat import prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.samples import Sample
from relax_core.testing.tiny import tiny_job, write_random_weights
from relax_core.testing.tiny_media import MEDIA_ARCHITECTURES

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda kind="llama", **settings: write_model(tmp_path_factory.mktemp(kind), kind, **settings))


@pytest.fixture(scope="session")
def plain(tiny):
    return cache(lambda kind="llama", **settings: PlainRun(tiny(kind, **settings)))


@pytest.fixture
def settings_of(tmp_path):
    """A model, and data for a task. In RL, the reward is the share of odd tokens."""

    def settings(task, model):
        pairs = [(f"{a} plus {b}?", str(a + b) + "!" * (a * b % 7)) for a in range(4) for b in range(5)]
        columns = {
            "sft": lambda answer: {"completion": answer},
            "classification": lambda answer: {"label": len(answer) % 3},
            **dict.fromkeys(["dpo", "reward_model"], lambda answer: {"chosen": answer, "rejected": "No idea"}),
        }
        rows = [{"prompt": prompt} | (columns[task](answer) if task in columns else {}) for prompt, answer in pairs]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        common = [
            f"model.path={model}",
            "model.dtype=float32",
            "model.compile=false",
            f"data.path={tmp_path}/rows.jsonl",
        ]
        if task in columns:
            return [*common, "task.workers=0"]
        (tmp_path / "odd.py").write_text("def share(response_ids):\n    return sum(i % 2 for i in response_ids) / 6\n")
        rollout = ["rollout.prompts_per_step=5", "rollout.group_size=4", "rollout.max_tokens=6"]
        return [*common, *rollout, f"reward.name={tmp_path}/odd.py:share", "reward.workers=1"]

    return settings


@pytest.fixture(scope="session")
def vl(tmp_path_factory):
    """A Qwen3-VL whose tower feeds two of its four layers."""
    folder, (tokenizer, config, processor) = tmp_path_factory.mktemp("vl"), MEDIA_ARCHITECTURES["qwen3_vl"]()
    config["text_config"]["num_hidden_layers"], config["vision_config"]["deepstack_visual_indexes"] = 4, [0, 1]
    write_random_weights(folder, AutoModelForMultimodalLM, AutoConfig.for_model("qwen3_vl", **config), seed=0)
    processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pictured(vl, tmp_path_factory):
    """Groups whose prompts have one image, only text, a repeated image among others, and a video."""
    folder, rng, model = tmp_path_factory.mktemp("images"), np.random.default_rng(0), tiny_job(vl).model

    def noise(width, height):
        path = folder / f"{rng.integers(10**9)}.png"
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(path)
        return str(path)

    def sample(parts, steps):
        conversation = Conversation([{"role": "user", "content": parts}])
        prompt = prompt_ids(model.tokenizer, conversation, templated=True)
        ids, signals = (
            np.append(prompt, rng.integers(3, 200, steps, np.int32)),
            {"weight": rng.random(steps, np.float32)},
        )
        return model.media.expand(Sample(ids, np.arange(len(ids)) >= len(prompt), signals), conversation.media)

    wide, tall = ({"type": "image", "image": noise(*size)} for size in ((48, 24), (32, 56)))
    video, text = {"type": "video", "video": [noise(24, 32) for _ in range(6)]}, {"type": "text", "text": "Why?"}
    prompts = [[wide, text], [text], [tall, text, wide, tall], [video, wide]]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield [[sample(parts, steps) for steps in (3, 8)] for parts in prompts]
