"""Tiny Gemma 4 checkpoints with random weights, laid out as the released ones are, and their real sizes."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import (
    Gemma4AudioFeatureExtractor,
    Gemma4Config,
    Gemma4ForConditionalGeneration,
    Gemma4ImageProcessorPil,
    PreTrainedTokenizerFast,
)
from transformers.utils.logging import disable_progress_bar

from relax_core.testing.tiny import COMMON, tiny_tokenizer
from relax_gemma4.dialect import DELIMITERS

# The released format for text, reasoning and images. It leaves out tools.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{% if message.reasoning_content %}<|channel>thought\n{{ message.reasoning_content }}\n<channel|>{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}{% endfor %}{% endif %}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
NAMED_TOKENS = {
    "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>",
    "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>",
}  # fmt: skip
OTHER_TOKENS = (*DELIMITERS, "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>", "<|video|>")

_RELEASED = {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision",
    "vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024,
    "final_logit_softcapping": 30.0, "max_position_embeddings": 262144,
}  # fmt: skip
REAL_SIZES = {
    "31b": _RELEASED | {
        "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4,
    },
    "26b": _RELEASED | {
        "num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    },
}  # fmt: skip

_DENSE = _RELEASED | COMMON | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 9,
    "num_key_value_heads": 4, "num_global_key_value_heads": 2, "head_dim": 8, "global_head_dim": 16,
    "final_logit_softcapping": 2.0, "initializer_range": 0.1,
}  # fmt: skip
FORMS = {
    "dense": _DENSE,
    "moe": _DENSE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    # As E2B is.
    "small": _DENSE | {
        "attention_k_eq_v": False, "use_bidirectional_attention": None, "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 320, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    },
}  # fmt: skip
_VISION = {
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8,
    "num_key_value_heads": 2, "patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 160,
    "standardize": True, "initializer_range": 0.2,
}  # fmt: skip


def gemma_tokenizer(template: str | None = TEMPLATE) -> PreTrainedTokenizerFast:
    """A token for each byte, and Gemma 4's special ones."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer().backend_tokenizer, chat_template=template,
        bos_token="<bos>", eos_token="<eos>", pad_token="<|endoftext|>", extra_special_tokens=NAMED_TOKENS,
    )  # fmt: skip
    tokenizer.add_tokens(list(OTHER_TOKENS), special_tokens=True)
    return tokenizer


def write_gemma(folder: Path, form: str = "dense", *, dtype: torch.dtype = torch.float32, **settings: Any) -> Path:
    """In several shards, with a vision tower. Norms and scales are random too, so that two that are mixed up show."""
    tokenizer = gemma_tokenizer()
    text = FORMS[form] | {"vocab_size": 320, "eos_token_id": tokenizer.eos_token_id} | settings
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Gemma4ForConditionalGeneration(Gemma4Config(text_config=text, vision_config=dict(_VISION), **ids))
        for name, tensor in network.state_dict().items():
            if tensor.dim() == 1:
                # Attention has no scale of its own: these two norms stand in for it.
                tensor.mul_(0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)
                tensor.add_(0.1 * torch.randn_like(tensor))
    disable_progress_bar()
    network.to(dtype).save_pretrained(folder, max_shard_size="60KB")
    tokenizer.save_pretrained(folder)
    images = Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    parts = {"image_processor": images, "feature_extractor": Gemma4AudioFeatureExtractor()}
    parts = {name: json.loads(part.to_json_string()) for name, part in parts.items()}
    (folder / "processor_config.json").write_text(json.dumps(parts | {"processor_class": "Gemma4Processor"}))
    return folder
