"""Time the training phase of the Megatron backend and of the usual recipe, in turn and on the same samples.

python time_megatron.py WORKLOAD [WORKLOAD ...] DIR [--steps 6] [--recipe-tokens 16384 24576]

DIR is written by workloads.py. A step runs from scored samples on the host to updated weights. Needs a GPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from megatron_recipe import Recipe, clipped_terms
from torch import Tensor
from workloads import WORKLOADS, Workload

from relax_core.config_parser import load_config
from relax_core.interfaces.backend import Backend
from relax_core.job import Job
from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Batch, Sample

WARM_UP_STEPS = 2


def draw_groups(workload: Workload, vocab_size: int, seed: int) -> list[list[Sample]]:
    rng, groups = np.random.default_rng(seed), []
    for _ in range(workload.prompts_per_step):
        prompt, group = rng.integers(2, vocab_size, rng.integers(*workload.prompt_tokens, endpoint=True)), []
        for length in rng.geometric(1 / workload.mean_reply_tokens, workload.group_size):
            reply = rng.integers(2, vocab_size, min(length, workload.max_reply_tokens))
            ids, advantage = np.append(prompt, reply).astype(np.int32), np.full(len(reply), rng.normal(), np.float32)
            group.append(Sample(ids, np.arange(len(ids)) >= len(prompt), {"advantage": advantage}))
        groups.append(group)
    return groups


def reply_tokens(groups: Sequence[Sequence[Sample]]) -> int:
    return sum(sample.steps for group in groups for sample in group)


def relax_step(backend: Backend, groups: Sequence[Sequence[Sample]]) -> float:
    def objective(outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        return (clipped_terms(outputs["logp"], outputs["logp"].detach(), batch.signals["advantage"]) * batch.mask).sum()

    backend.accumulate(backend.packing.in_order(groups), objective)
    norm = backend.finish_gradient(1 / reply_tokens(groups))
    backend.apply_gradient(1e-9)
    return norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--recipe-tokens", type=int, nargs="+", default=[16384, 24576], help="in a micro-batch")
    args = parser.parse_args()

    job = Job(load_config(None, [f"model.path={args.folder / 'model'}", "backend.name=megatron"]))
    backend = job.backend.start(job, LogProbHead(job.model.vocab_size))
    recipe = Recipe(backend._model.stages[0])
    trainers = {f"relax, {backend.packing.budget}": partial(relax_step, backend)}
    trainers |= {f"recipe, {tokens}": partial(recipe.step, budget=tokens) for tokens in args.recipe_tokens}
    for workload in args.workloads:
        timed: dict[str, list[tuple[float, ...]]] = {name: [] for name in trainers}
        for step in range(WARM_UP_STEPS + args.steps):
            groups = draw_groups(WORKLOADS[workload], job.model.vocab_size, step)
            for name, train in trainers.items():
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                held, started = torch.cuda.memory_allocated(), time.perf_counter()
                norm = train(groups)
                torch.cuda.synchronize()
                seconds = time.perf_counter() - started
                print(f"{workload}, step {step}, {name}: {seconds:.3f} s", file=sys.stderr, flush=True)
                timed[name].append((seconds, reply_tokens(groups), torch.cuda.max_memory_allocated() - held, norm))
        for name, steps in timed.items():
            times, tokens, peaks, norms = np.array(steps[WARM_UP_STEPS:]).T
            figures = {
                "s_per_step": times.mean(),
                "s_min": times.min(),
                "s_max": times.max(),
                "tokens_per_s": tokens.sum() / times.sum(),
                "activations_gib": peaks.max() / 2**30,
                "grad_norm": norms.mean(),  # Equal norms show that both do the same mathematics.
            }
            rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
            print(json.dumps({"workload": workload, "trainer": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
