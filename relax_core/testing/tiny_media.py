"""Tiny checkpoints that read images, video or audio, each with its processor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from relax_core.testing.tiny import COMMON, tiny_tokenizer, write_random_weights

QWEN_VL = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}
QWEN_VL_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
IDEFICS_TOKENS = (
    "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)  # fmt: skip
AUDIO_TOKENS = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")

Recipe = tuple[PreTrainedTokenizerFast, dict[str, Any], Any]  # the tokenizer, the config and the media's processor


def _tokenizer(placeholders: dict[str, str], tokens: tuple[str, ...]) -> PreTrainedTokenizerFast:
    tokenizer = tiny_tokenizer(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ {placeholders!r}.get(part.type) or part.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def _qwen_vl(text: dict[str, Any], vision: dict[str, Any]) -> Recipe:
    tokenizer = _tokenizer(QWEN_VL, QWEN_VL_TOKENS)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    rope["mrope_interleaved"] = True  # transformers assumes it, and SGLang reads it
    config = dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_VL_TOKENS), strict=True)) | {
        "text_config": COMMON | {"vocab_size": len(tokenizer), "rope_parameters": rope} | text,
        "vision_config": {
            "depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "patch_size": 4,
            "out_hidden_size": 32, "num_position_embeddings": 16, "initializer_range": 0.2, **vision,
        },
    }  # fmt: skip
    size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    return tokenizer, config, transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)


def _idefics3() -> Recipe:
    tokenizer = _tokenizer({"image": "<image>"}, IDEFICS_TOKENS)
    config = {
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0,
        "text_config": COMMON | {"vocab_size": len(tokenizer), "model_type": "llama"},
        "vision_config": {
            "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2,
            "image_size": 16, "patch_size": 4, "initializer_range": 0.2,
        },
    }  # fmt: skip
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    return tokenizer, config, transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)


def _qwen2_audio() -> Recipe:
    tokenizer = _tokenizer({"audio": "".join(AUDIO_TOKENS)}, AUDIO_TOKENS)
    config = {
        "audio_token_index": tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
        "text_config": COMMON | {"vocab_size": len(tokenizer), "model_type": "qwen2"},
        "audio_config": {
            "encoder_layers": 1, "d_model": 16, "encoder_ffn_dim": 32, "encoder_attention_heads": 2,
            "num_mel_bins": 16, "max_source_positions": 50, "initializer_range": 0.2,
        },
    }  # fmt: skip
    sounds = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    return tokenizer, config, transformers.Qwen2AudioProcessor(sounds, tokenizer, tokenizer.chat_template)


_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
MEDIA_ARCHITECTURES: dict[str, Callable[[], Recipe]] = {
    "qwen3_vl": lambda: _qwen_vl({}, {"deepstack_visual_indexes": [0]}),
    "qwen3_5": lambda: _qwen_vl(_HYBRID, {}),
    "idefics3": _idefics3,
    "qwen2_audio": _qwen2_audio,
}


def write_tiny_media_model(folder: Path, model_type: str = "qwen3_vl", *, seed: int = 0) -> Path:
    tokenizer, config, processor = MEDIA_ARCHITECTURES[model_type]()
    write_random_weights(folder, AutoModelForMultimodalLM, AutoConfig.for_model(model_type, **config), seed)
    processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
