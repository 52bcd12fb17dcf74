"""Time sampling and training with and without routing replay, in turns, and print one line of JSON.

python replay.py [key=value ...]

The model is a random mixture of experts with a byte vocabulary. A real one does more other work for each choice.
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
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
PROMPTS, GROUP, TOKENS, ROUNDS = (32, 8, 256, 13) if ON_GPU else (2, 8, 32, 9)
WIDTH = 1024 if ON_GPU else 256
SHAPE = {
    "hidden_size": WIDTH, "moe_intermediate_size": WIDTH // 2, "num_hidden_layers": 6, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": WIDTH // 8, "num_experts": 64 if ON_GPU else 16, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "initializer_range": 0.02,
}  # fmt: skip


class Side:
    def __init__(self, model: Path, replays: bool) -> None:
        settings = [f"model.path={model}", "backend.micro_batch_tokens=16384", "engine.max_batch=256"]
        job = Job(load_config(None, [*settings, "engine.cache_tokens=100000", *sys.argv[1:]]))
        job.replays_routing = replays
        self.backend = job.backend.start(job, LogProbHead(VOCAB_SIZE))
        self.engine = job.component("engine", "embedded").start(job, 2 * TOKENS)
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def step(self, prompts: np.ndarray) -> None:
        started = time.perf_counter()
        futures = self.engine.submit([Request(ids, TOKENS, seed) for seed, ids in enumerate(prompts.repeat(GROUP, 0))])
        completions = iter([future.result() for future in futures])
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
        for phase, took in {
            "sampling": sampled - started,
            "training": ended - sampled,
            "step": ended - started,
        }.items():
            self.seconds[phase].append(took)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda" if ON_GPU else "cpu"):
            model = write_tiny_model(Path(folder), "qwen3_moe", **SHAPE)
        plain, replaying = Side(model, False), Side(model, True)
        with closing(plain.engine), closing(replaying.engine):
            for seed in range(1 + ROUNDS):
                for side in (plain, replaying)[:: (-1) ** seed]:
                    side.step(np.random.default_rng(seed).integers(0, VOCAB_SIZE, (PROMPTS, TOKENS), np.int32))
    figures = {}
    for phase in plain.seconds:
        without, with_ = plain.seconds[phase][1:], replaying.seconds[phase][1:]
        costs = [round(100 * (b / a - 1), 2) for a, b in zip(without, with_, strict=True)]
        figures[phase] = {"s": round(median(without), 3), "percent": median(costs), "range": [min(costs), max(costs)]}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
