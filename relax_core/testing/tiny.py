"""Tiny checkpoints with random weights, of real architectures, that need no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from relax_core.config_parser import load_config
from relax_core.job import Job

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256

COMMON = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024, "vocab_size": VOCAB_SIZE,
    "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip

# What each adds to the common shape.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tiny_tokenizer(chat_template: str | None = CHATML) -> PreTrainedTokenizerFast:
    """One token for each byte, after the special ones."""
    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    end = SPECIAL_TOKENS[0]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token=end, chat_template=chat_template
    )


def write_tiny_model(folder: Path, model_type: str = "llama", *, seed: int = 0, **settings: Any) -> Path:
    """Write a checkpoint and its tokenizer. `settings` go into the model's config."""
    config = AutoConfig.for_model(model_type, **COMMON | ARCHITECTURES.get(model_type, {}) | settings)
    write_random_weights(folder, AutoModelForCausalLM, config, seed)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_random_weights(folder: Path, auto_class: Any, config: Any, seed: int) -> None:
    disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        # Eager attention is the one that every architecture implements in full.
        auto_class.from_config(config, attn_implementation="eager").save_pretrained(folder)


def tiny_job(model: Path, overrides: Sequence[str] = ()) -> Job:
    """A float32 job on `model`, without compiling."""
    return Job(load_config(None, [f"model.path={model}", "model.dtype=float32", "model.compile=false", *overrides]))
