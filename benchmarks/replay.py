"""Time sampling and training with and without routing replay, in turns, and print one line of JSON.

python replay.py [--steps 8] [--profile] [key=value ...]

On a GPU the model has four random layers of Qwen3-30B-A3B's widths, so a token takes as much arithmetic for each choice
as there. To fit twice into 40 GB it has 32 experts of the 128, and a byte vocabulary.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import torch

from relax_core.config_parser import load_config
from relax_core.interfaces.engine import Request
from relax_core.job import Job
from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Sample
from relax_core.testing.tiny import VOCAB_SIZE, write_tiny_model
from relax_core.trajectory import Trajectory, Verdict, share_history

ON_GPU = torch.cuda.is_available()
PROMPTS, GROUP, PROMPT_TOKENS, REPLY_TOKENS = (32, 8, 256, 512) if ON_GPU else (2, 8, 16, 32)
WIDTH = 2048 if ON_GPU else 128
SHAPE = {
    "hidden_size": WIDTH, "moe_intermediate_size": WIDTH * 3 // 8, "num_hidden_layers": 4, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": WIDTH // 16, "num_experts": 32, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "initializer_range": 0.02, "max_position_embeddings": 1024, "dtype": "bfloat16",
}  # fmt: skip


class Side:
    def __init__(self, model: Path, overrides: list[str], *, replays: bool) -> None:
        settings = [f"model.path={model}", "backend.micro_batch_tokens=16384", "engine.max_batch=256"]
        job = Job(load_config(None, [*settings, "engine.cache_tokens=150000", *overrides]))
        job.replays_routing = replays
        self.backend = job.backend.start(job, LogProbHead(VOCAB_SIZE))
        self.engine = job.component("engine", "embedded").start(job, PROMPT_TOKENS + REPLY_TOKENS)
        self._name = "replay:" if replays else "plain: "
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def step(self, prompts: np.ndarray) -> None:
        started = time.perf_counter()
        requests = [Request(ids, REPLY_TOKENS, seed) for seed, ids in enumerate(prompts.repeat(GROUP, 0))]
        completions = iter([future.result() for future in self.engine.submit(requests)])
        sampled, groups = time.perf_counter(), []
        for ids in prompts:
            prompt = Sample(ids, np.zeros(len(ids), bool))
            group = [Trajectory.of(0, member, prompt, next(completions), Verdict({})) for member in range(GROUP)]
            share_history(group)
            groups.append([trajectory.sample for trajectory in group])
        self.backend.accumulate(self.backend.packing.in_order(groups), lambda outputs, _: outputs["logp"].sum())
        self.backend.finish_gradient(1.0)
        self.backend.apply_gradient(0.0)
        if ON_GPU:
            torch.cuda.synchronize()
        ended = time.perf_counter()
        seconds = {"sampling": sampled - started, "training": ended - sampled, "step": ended - started}
        for phase, took in seconds.items():
            self.seconds[phase].append(took)
        print(self._name, *(f"{phase} {took:.4f} s" for phase, took in seconds.items()), file=sys.stderr, flush=True)


def print_costs(plain: Side, replaying: Side) -> None:
    """The first step is the warm-up."""
    figures = {}
    for phase in plain.seconds:
        without, with_ = plain.seconds[phase][1:], replaying.seconds[phase][1:]
        costs = [round(100 * (b / a - 1), 2) for a, b in zip(without, with_, strict=True)]
        figures[phase] = {"s": round(median(without), 3), "percent": median(costs), "range": [min(costs), max(costs)]}
    print(json.dumps(figures | {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1)}), flush=True)


def print_kernels(plain: Side, replaying: Side, prompts: np.ndarray) -> None:
    """The GPU's time in one step of each, and the kernels that differ most."""
    times: list[Counter[str]] = []
    for side in (plain, replaying):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            side.step(prompts)
        times.append(Counter({event.key: event.self_device_time_total / 1e3 for event in profile.key_averages()}))
    print(f"GPU time: {times[0].total():.1f} ms without replay, {times[1].total():.1f} ms with it")
    times[1].subtract(times[0])
    for name, more in sorted(times[1].items(), key=lambda item: -abs(item[1]))[:14]:
        print(f"{more:+7.2f} ms  {name[:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--profile", action="store_true", help="then say where the GPU's extra time goes")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    steps = np.random.default_rng(0).integers(0, VOCAB_SIZE, (1 + args.steps, PROMPTS, PROMPT_TOKENS), np.int32)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda" if ON_GPU else "cpu"):
            model = write_tiny_model(Path(folder), "qwen3_moe", **SHAPE)
        plain, replaying = (Side(model, args.overrides, replays=replays) for replays in (False, True))
    with closing(plain.engine), closing(replaying.engine):
        for number, prompts in enumerate(steps):
            for side in (plain, replaying)[:: (-1) ** number]:
                side.step(prompts)
        print_costs(plain, replaying)
        if args.profile:
            print_kernels(plain, replaying, steps[0])


if __name__ == "__main__":
    main()
