"""The parts of tiny pipelines with random weights, of the real classes, that need no download."""

from collections.abc import Sequence
from typing import Any

from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler
from transformers import PreTrainedTokenizerFast

from relax_core.testing.tiny import tiny_tokenizer

LATENT_CHANNELS = 4
# As one token, this leaves the pipelines' template with the 34 tokens that they expect to drop.
TEMPLATE_START = (
    "Describe the image by detailing the color, shape, size, texture"
    ", quantity, text, spatial relationships of the object"
)


def tiny_parts(words: Sequence[str] = (), **vae: Any) -> dict[str, Any]:
    """A tokenizer of bytes and `words`, a scheduler, and a VAE for which a token is 8 pixels wide."""
    tokenizer: PreTrainedTokenizerFast = tiny_tokenizer(None)
    tokenizer.add_tokens([TEMPLATE_START, "assistant", *words])
    shape = {
        "base_dim": 8, "z_dim": LATENT_CHANNELS, "dim_mult": [1, 2, 2], "num_res_blocks": 1,
        "temperal_downsample": [False, True],
        "latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.5, 1.0, 2.0],
    }  # fmt: skip
    return {
        "tokenizer": tokenizer,
        "vae": AutoencoderKLQwenImage(**shape | vae),
        "scheduler": FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
    }


def tiny_text_config(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }  # fmt: skip
