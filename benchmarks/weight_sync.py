"""Bytes and pause for one update by each weight-sync strategy, on a real SGLang server.

The weights come from real steps of RL in bfloat16. Run `weight_sync.py MODEL COMMAND`, where COMMAND starts SGLang.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from torch import Tensor

from relax_core.builtin.sglang.program import KEY_VARIABLE
from relax_core.config_parser import load_config
from relax_core.job import Job

LORA_RANK = 16


def versions(model: str, folder: Path, steps: int, *more: str) -> Iterator[dict[str, Tensor]]:
    """What the trainer hands over at the start and after each step."""
    rows = [{"prompt": f"Write a sentence about the number {number}."} for number in range(64)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def odd(response_ids):\n    return sum(token % 2 for token in response_ids)\n")
    settings = [f"model.path={model}", "model.dtype=bfloat16", "model.compile=false", f"data.path={folder}/rows.jsonl"]
    settings += [f"reward.name={folder}/reward.py:odd", "optim.lr=1e-6", f"run.steps={steps}", "eval.holdout=0"]
    settings += ["rollout.prompts_per_step=2", "rollout.group_size=4", "rollout.max_tokens=8", *more]
    job = Job(load_config(None, settings))
    trainer: Any = job.task.prepare(job)
    with trainer.started():
        for step in range(steps + 1):
            if step:
                trainer.step(step)
            weights = trainer._policy.adapter() if more else trainer._policy.weights()
            yield {name: weight.clone() for name, weight in weights}


def measure(model: str, url: str, strategy: str, updates: list[dict[str, Tensor]]) -> dict[str, Any]:
    """Bytes are those that cross the loopback interface, and those written to files."""
    job = Job(load_config(None, [f"model.path={model}", "model.dtype=bfloat16", f"model.lora.rank={LORA_RANK}"]))
    sync, pauses = job.build("weight_sync", strategy, {}, key="weight_sync"), Counter()
    figures = []
    with closing(job.build("engine", "sglang", {"urls": [url]}, key="engine").start(job, 64)) as engine:
        halt = engine._steward.halt

        async def timed_halt(server: Any) -> None:
            pauses["began"] = time.perf_counter()
            await halt(server)

        engine._steward.halt = timed_halt
        for version, weights in enumerate(updates):
            before, started = moved_bytes(), time.perf_counter()
            with engine.paused():
                sync.push(weights.items(), engine, version)
            ended = time.perf_counter()
            figures.append(((moved_bytes() - before) / 1e6, ended - pauses["began"], ended - started))
    names = ("megabytes", "servers_paused_s", "trainer_waits_s")
    medians = {
        name: round(median(column), 3) for name, column in zip(names, zip(*figures[1:], strict=True), strict=True)
    }
    return {"strategy": strategy, **medians, "each_megabytes": [round(each[0], 1) for each in figures[1:]]}


def moved_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent + psutil.Process().io_counters().write_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("command")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole = list(versions(args.model, Path(folder), args.steps))
        adapters = list(versions(args.model, Path(folder), args.steps, f"model.lora.rank={LORA_RANK}"))
    job = Job(load_config(None, [f"model.path={args.model}", "model.dtype=bfloat16"]))
    lora = f"--enable-lora --max-lora-rank {LORA_RANK} --lora-target-modules all"
    with closing(
        job.build("engine", "sglang", {"command": args.command, "args": lora}, key="engine").start(job, 64)
    ) as owner:
        (server,) = owner.fleet.pool.servers
        os.environ[KEY_VARIABLE], server.loading_weights = server.key, True  # Its own pool leaves it alone.
        for strategy in ("files", "broadcast", "shared", "delta", "adapter"):
            print(
                json.dumps(measure(args.model, server.url, strategy, adapters if strategy == "adapter" else whole)),
                flush=True,
            )


if __name__ == "__main__":
    main()
