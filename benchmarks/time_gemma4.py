"""Time packed SFT of Gemma 4, at real widths with fewer layers, in Relax and in transformers with SDPA.

python time_gemma4.py DIR TRAINER [--size 31b] [--layers 6] [--tokens 8192] [--steps 2] [--profile]

The first call writes random weights to DIR. Each trainer gets the same packs, and prints a line of JSON a workload.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from relax_gemma4.testing import FORMS, REAL_SIZES, gemma_tokenizer
from transformers import AutoModelForMultimodalLM, Gemma4Config, Gemma4ForConditionalGeneration

from relax_core.config_parser import load_config
from relax_core.job import Job
from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Sample

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = REAL_SIZES | {"tiny": FORMS["dense"] | {"vocab_size": 320, "layer_types": None}}
PACKS_PER_STEP, LR = 4, 1e-6
# A row's median length, as a share of the pack, and the spread of its logarithm.
WORKLOADS = {"chats": (0.2, 0.8), "documents": (1.0, 0.0)}
HEADER = [2, 105, 9, 107]  # Every row starts alike.

type Pack = list[Sample]
type Step = Callable[[list[Pack]], float]


def write_model(folder: Path, size: str, layers: int) -> None:
    config = Gemma4Config(text_config=SIZES[size] | {"num_hidden_layers": layers})
    torch.manual_seed(0)
    with DEVICE:
        AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    gemma_tokenizer().save_pretrained(folder)


def draw_pack(rng: np.random.Generator, workload: str, tokens: int, vocabulary: int) -> Pack:
    """Rows that fill it exactly. The last three quarters of each are trained."""
    (median, spread), rows = WORKLOADS[workload], []
    while tokens:
        length = max(16, int(median * (tokens + sum(len(row.ids) for row in rows)) * rng.lognormal(sigma=spread)))
        length = length if length + 16 <= tokens else tokens
        ids = np.append(HEADER, rng.integers(3, min(vocabulary, 250_000), length - len(HEADER))).astype(np.int32)
        rows.append(Sample(ids, np.arange(length) >= length // 4))
        tokens -= length
    return rows


def trained_tokens(packs: list[Pack]) -> int:
    return sum(row.steps for pack in packs for row in pack)


def relax(folder: Path, tokens: int) -> Step:
    job = Job(load_config(None, [f"model.path={folder}", "backend.name=fsdp", f"backend.micro_batch_tokens={tokens}"]))
    backend = job.backend.start(job, LogProbHead(None))

    def step(packs: list[Pack]) -> float:
        losses = []

        def objective(outputs, batch):
            losses.append((loss := -outputs["logp"].where(batch.mask, 0).sum()).detach())
            return loss

        backend.accumulate(map(backend.packing.of, packs), objective)
        backend.finish_gradient(1 / trained_tokens(packs))
        backend.apply_gradient(LR)
        return sum(losses).item() / trained_tokens(packs)

    return step


def transformers(dtype: torch.dtype, folder: Path, tokens: int) -> Step:
    """What its Trainer does with flattened batches. Weights and optimizer state are in `dtype`."""
    network = Gemma4ForConditionalGeneration.from_pretrained(folder, attn_implementation="sdpa", device_map=DEVICE)
    optimizer = torch.optim.AdamW(network.to(dtype).train().parameters(), LR, weight_decay=0, fused=True)

    def step(packs: list[Pack]) -> float:
        total = 0
        for pack in packs:
            columns = zip(
                *((r.ids, np.arange(len(r.ids)), np.where(r.trained, r.ids, -100)) for r in pack), strict=True
            )
            ids, positions, labels = (torch.from_numpy(np.concatenate(c)).long().to(DEVICE)[None] for c in columns)
            with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE.type == "cuda" and dtype == torch.float32):
                loss = network(
                    ids, position_ids=positions, labels=labels, use_cache=False,
                    num_items_in_batch=trained_tokens(packs),
                ).loss  # fmt: skip
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


TRAINERS = {
    "relax": relax,
    "transformers-bfloat16": partial(transformers, torch.bfloat16),
    "transformers-float32": partial(transformers, torch.float32),
}


def measure(args: argparse.Namespace) -> None:
    step, rng = TRAINERS[args.trainer](args.folder, args.tokens), np.random.default_rng(0)
    draw = partial(draw_pack, rng, tokens=args.tokens, vocabulary=SIZES[args.size]["vocab_size"])
    first_loss = step([draw(workload) for workload in WORKLOADS])
    for workload in WORKLOADS:
        steps = [[draw(workload) for _ in range(PACKS_PER_STEP)] for _ in range(args.steps)]
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        for packs in steps:
            step(packs)  # Reading its loss waits for the device.
        figures = {
            "trainer": args.trainer, "workload": workload, "first_loss": round(first_loss, 4),
            "tokens_per_s": round(args.steps * PACKS_PER_STEP * args.tokens / (time.perf_counter() - started)),
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        }  # fmt: skip
        print(json.dumps(figures), flush=True)
    if args.profile:
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.type.upper())]) as run:
            step([draw(workload) for workload in WORKLOADS])
        for kernel in sorted(run.key_averages(), key=lambda kernel: -kernel.self_device_time_total)[:32]:
            print(f"{kernel.self_device_time_total / 1000:8.1f} ms {kernel.count:4} x {kernel.key[:110]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("--size", choices=SIZES, default="31b")
    parser.add_argument("--layers", type=int, default=6, help="every sixth is global, and so is the last")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--profile", action="store_true", help="list the kernels, on a pack of each workload")
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        write_model(args.folder, args.size, args.layers)
    measure(args)


if __name__ == "__main__":
    main()
