"""Times one update on 8-turn episodes: as the tree that Relax trains, and as one sequence for each turn.

The two take turns on the same model and episodes. Times are CPU seconds on a CPU, and wall-clock on a GPU.
"""

import argparse
import json
import time
from statistics import median

import numpy as np
import torch
from relax_agents.testing import staged

from relax_core.data.rows import Row
from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Sample

TURNS = 8
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was"]


def words(count: int, random: np.random.Generator) -> str:
    return " ".join(random.choice(WORDS, count))


class World:
    def __init__(self, tokens: int) -> None:
        self._tokens, self._random = tokens, np.random.default_rng(0)

    def reset(self) -> None:
        pass

    def step(self, reply: dict) -> tuple[str, float, bool]:
        return words(self._tokens, self._random), 0.0, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=1, help="of one prompt; more would share it too")
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--turn", type=int, default=16, help="tokens in each reply, and in each observation")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()

    random = np.random.default_rng(1)
    world = f"agent.environments.python={{path: '{__file__}:World', kwargs: {{tokens: {args.turn}}}}}"
    settings = [world, f"agent.max_turns={TURNS}", "optim.beta1=0", "optim.max_grad_norm=1e30", *args.overrides]
    with staged(args.model, settings, lambda _: words(args.turn, random), [Row(words(args.prompt, random))]) as stage:
        episodes = stage.play(args.episodes)
    job = stage.job
    job.config.optim.lr = 0.0
    backend = job.backend.start(job, LogProbHead(job.model.vocab_size))
    turns = []
    for request, done in stage.engine.log:
        ids = np.concatenate([request.prompt, done.ids])
        turns.append(Sample(ids, np.arange(len(ids)) >= len(request.prompt)))
    sides = {
        "tree": lambda: list(backend.packing.in_order([[sample for each in episodes for sample in each.samples]])),
        "turns": lambda: [backend.packing.of([sample]) for sample in turns],  # apart, or they would be a tree again
    }

    def clock() -> float:
        if job.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() if job.on_gpu else time.process_time()

    seconds, gradients = {name: [] for name in sides}, {}
    for _ in range(1 + args.repeats):
        for name, batches in sides.items():
            started = clock()
            backend.accumulate(batches(), lambda outputs, batch: outputs["logp"].where(batch.mask, 0).sum())
            backend.finish_gradient(1.0)
            seconds[name].append(clock() - started)
            backend.apply_gradient(0.0)
            # With beta1=0, AdamW's first moment is the gradient.
            gradients[name] = torch.cat(
                [t.flatten() for key, t in backend.state().items() if key.startswith("exp_avg/")]
            )
    ratios = [slow / fast for fast, slow in zip(seconds["tree"][1:], seconds["turns"][1:], strict=True)]
    figures = {
        "tokens": {name: sum(batch.tokens for batch in batches()) for name, batches in sides.items()},
        "seconds": {name: round(median(times[1:]), 2) for name, times in seconds.items()},
        "speed_up": [round(value, 2) for value in (min(ratios), median(ratios), max(ratios))],
        "relative_gradient_difference": float(
            (gradients["tree"] - gradients["turns"]).norm() / gradients["turns"].norm()
        ),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
