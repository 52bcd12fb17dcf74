"""A tiny Krea-2 with random weights."""

from typing import Any

import torch
from diffusers import Krea2Pipeline, Krea2Transformer2DModel
from relax_diffusion.testing import LATENT_CHANNELS, tiny_parts, tiny_text_config
from transformers import Qwen3VLConfig, Qwen3VLModel


def tiny_pipeline(parts: dict[str, Any] | None = None, **transformer: Any) -> Krea2Pipeline:
    """`parts` are those of `tiny_parts`, and `transformer` goes into the transformer's config."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = parts or tiny_parts()
        text = tiny_text_config(parts["tokenizer"]) | {"head_dim": 16}
        vision = {
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
            "deepstack_visual_indexes": [],
        }  # fmt: skip
        encoder = Qwen3VLModel(Qwen3VLConfig(text_config=text, vision_config=vision))
        shape = {
            "in_channels": 4 * LATENT_CHANNELS, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2,
            "num_key_value_heads": 1, "intermediate_size": 64, "timestep_embed_dim": 32, "axes_dims_rope": (4, 6, 6),
            "text_hidden_dim": text["hidden_size"], "num_text_layers": 2, "text_num_attention_heads": 2,
            "text_num_key_value_heads": 2, "text_intermediate_size": 32, "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 1,
        }  # fmt: skip
        network = Krea2Transformer2DModel(**shape | transformer)
        for name, weight in network.named_parameters():
            if "norm" in name or "table" in name:  # They start at zero, which would hide their misuse.
                torch.nn.init.normal_(weight, std=0.1)
        return Krea2Pipeline(
            text_encoder=encoder.eval(), transformer=network, text_encoder_select_layers=(1, 2), **parts
        )
