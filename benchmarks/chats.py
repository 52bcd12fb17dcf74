"""Write the SFT workload: a random-weight checkpoint, and conversations of chat-like, long-tailed lengths.

python chats.py OUT_DIR [--shape qwen3-0.6b] [--rows 4096] [--scale 1] [--seed 0]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from workloads import SHAPES, WORKLOADS, build_model, build_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} <|im_end|>{% endgeneration %}{% else %}{{ m.content }} <|im_end|>{% endif %} "
    "{% endfor %}{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)
WORDS = ("<|im_start|>", "<|im_end|>", "user", "assistant")
MEDIAN_TOKENS = {"user": 60, "assistant": 200}
MAX_TOKENS = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the lengths")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hidden, ffn, layers, heads, kv_heads, head_dim, vocab = SHAPES[args.shape]
    torch.manual_seed(args.seed)
    build_model(args.shape, WORKLOADS["cpu"]).save_pretrained(args.out / "model")
    tokenizer = build_tokenizer(vocab, WORDS)
    tokenizer.add_special_tokens({"additional_special_tokens": list(WORDS[:2])})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(args.out / "model")

    rng, lengths, trained = np.random.default_rng(args.seed), [], 0
    with (args.out / "chats.jsonl").open("w") as rows:
        while len(lengths) < args.rows:
            roles = list(MEDIAN_TOKENS) * rng.geometric(0.5)
            sizes = [1 + int(args.scale * MEDIAN_TOKENS[role] * rng.lognormal(sigma=0.8)) for role in roles]
            if (length := sum(sizes) + 3 * len(sizes)) <= MAX_TOKENS:
                texts = [" ".join(f"t{i}" for i in rng.integers(2, vocab - len(WORDS), n).tolist()) for n in sizes]
                messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
                print(json.dumps({"messages": messages}), file=rows)
                lengths.append(length)
                trained += sum(sizes[1::2]) + len(sizes) // 2

    # Only what the loss needs: the head at trained tokens, the causal half of attention, and no recomputation.
    block_weights = layers * hidden * (3 * ffn + 2 * (heads + kv_heads) * head_dim)
    attention = layers * heads * head_dim * sum(length**2 for length in lengths)
    flops = 6 * (block_weights * sum(lengths) + hidden * vocab * trained + attention)
    figures = {"mean_row_tokens": np.mean(lengths), "trained_share": trained / sum(lengths)}
    (args.out / "workload.json").write_text(json.dumps(figures | {"flops_per_trained_token": flops / trained}))


if __name__ == "__main__":
    main()
