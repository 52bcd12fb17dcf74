"""A tiny Qwen-Image with random weights."""

from typing import Any

import torch
from diffusers import QwenImagePipeline, QwenImageTransformer2DModel
from relax_diffusion.testing import LATENT_CHANNELS, tiny_parts, tiny_text_config
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration


def tiny_pipeline(parts: dict[str, Any] | None = None, **transformer: Any) -> QwenImagePipeline:
    """`parts` are those of `tiny_parts`, and `transformer` goes into the transformer's config."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = parts or tiny_parts()
        text = tiny_text_config(parts["tokenizer"])
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        encoder = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
        shape = {
            "in_channels": 4 * LATENT_CHANNELS, "out_channels": LATENT_CHANNELS, "num_layers": 2,
            "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6),
            "joint_attention_dim": text["hidden_size"],
        }  # fmt: skip
        network = QwenImageTransformer2DModel(**shape | transformer)
        return QwenImagePipeline(text_encoder=encoder.eval(), transformer=network, **parts)
