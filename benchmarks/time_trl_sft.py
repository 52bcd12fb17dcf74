"""Time TRL's SFT trainer on a folder written by chats.py, and print a line of JSON for each setting.

python time_trl_sft.py DIR [SETTING ...] [--rows-per-step 128] [--steps 6]
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path

import torch
from chats import MAX_TOKENS
from datasets import Dataset
from measure import report
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

# Each has its micro-batch, in rows or in packs of MAX_TOKENS, and its attention.
SETTINGS = {
    "padded-8": (8, "sdpa", {}),
    "by-length-8": (8, "sdpa", {"train_sampling_strategy": "group_by_length"}),
    "by-length-16": (16, "sdpa", {"train_sampling_strategy": "group_by_length"}),
    "by-length-32": (32, "sdpa", {"train_sampling_strategy": "group_by_length"}),
    "packed-sdpa-1": (1, "sdpa", {"packing": True}),
    "packed-flex-4": (4, "flex_attention", {"packing": True}),
    "packed-flex-4-compiled": (4, "flex_attention", {"packing": True, "torch_compile": True}),
}


class Clock(TrainerCallback):
    def __init__(self):
        self.tokens, self.stepped_at = [], []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.stepped_at.append(time.time())


class CountingTrainer(SFTTrainer):
    def get_batch_samples(self, *arguments):
        batches, trained = super().get_batch_samples(*arguments)
        self.clock.tokens.append(int(trained))
        return batches, trained


def time_setting(folder: Path, name: str, rows_per_step: int, steps: int) -> None:
    started, on_gpu = time.time(), torch.cuda.is_available()
    size, attention, settings = SETTINGS[name]
    rows_in_one = MAX_TOKENS / json.loads((folder / "workload.json").read_text())["mean_row_tokens"]
    rows_in_micro_batch = size * (rows_in_one if settings.get("packing") else 1)
    rows = (folder / "chats.jsonl").read_text().splitlines()[: rows_per_step * steps * 2]
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            output_dir=scratch, max_steps=steps, max_length=MAX_TOKENS, assistant_only_loss=True,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=max(1, round(rows_per_step / rows_in_micro_batch)),
            gradient_checkpointing=False, bf16=on_gpu, use_cpu=not on_gpu,
            model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32", "attn_implementation": attention},
            save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True, **settings,
        )  # fmt: skip
        trainer = CountingTrainer(
            str(folder / "model"), config, train_dataset=Dataset.from_list([*map(json.loads, rows)])
        )
        trainer.clock = clock = Clock()
        trainer.add_callback(clock)
        trainer.train()
    # TRL may still be compiling for new shapes in the early steps, so the first half is the warm-up.
    report(started, clock.stepped_at[steps // 2 - 1 :], clock.tokens[steps // 2 - 1 : steps], setting=name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--rows-per-step", type=int, default=128)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    for name in args.settings:
        try:
            time_setting(args.folder, name, args.rows_per_step, args.steps)
        except Exception as error:
            print(f"{name} does not run here: {error!r:.300}", flush=True)
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
