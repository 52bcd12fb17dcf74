"""Time TRL's GRPO trainer on a folder written by workloads.py, and print one line of JSON.

python time_trl.py DIR [--micro-batch 16] [--steps 3] [--continuous-batching]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil
import torch
from datasets import Dataset
from measure import report
from rewards import checksum
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--micro-batch", type=int, default=16, help="replies in a micro-batch")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--continuous-batching", action="store_true")
    args = parser.parse_args()

    workload = json.loads((args.folder / "workload.json").read_text())
    rows = [json.loads(line) for line in (args.folder / "prompts.jsonl").read_text().splitlines()]
    on_gpu = torch.cuda.is_available()
    tokens, stepped_at = [], []

    def score(completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return [checksum(ids) for ids in completion_ids]

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if on_gpu:
                torch.cuda.synchronize()
            stepped_at.append(time.time())
            trainer.generation_config.max_new_tokens = workload["max_reply_tokens"]
            print(f"step {len(stepped_at)}: {tokens[-1]} reply tokens", flush=True)

    replies = workload["prompts_per_step"] * workload["group_size"]
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch, max_steps=args.steps, learning_rate=1e-9,
            num_generations=workload["group_size"], max_completion_length=workload["max_reply_tokens"],
            per_device_train_batch_size=args.micro_batch, gradient_accumulation_steps=replies // args.micro_batch,
            use_transformers_continuous_batching=args.continuous_batching,
            gradient_checkpointing=False, bf16=on_gpu, use_cpu=not on_gpu,
            model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
            save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        trainer = GRPOTrainer(
            model=str(args.folder / "model"), reward_funcs=score, args=config,
            train_dataset=Dataset.from_list(rows), callbacks=[Clock()],
        )  # fmt: skip
        # TRL compiles nothing, so short replies warm it up as well as a step of minutes would.
        trainer.generation_config.max_new_tokens = 16
        trainer.train()
    report(psutil.Process().create_time(), stepped_at, tokens)


if __name__ == "__main__":
    main()
