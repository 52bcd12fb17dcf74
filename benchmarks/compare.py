"""Time whole steps of Relax and TRL on one workload, each in a process of its own.

    python compare.py cpu [--trl-micro-batches 2 4 8] [--trl-steps 3] [key=value ...]

Relax runs twice: with its defaults, and with as many tokens in a micro-batch as TRL's best setting has on average.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS


def run(script: str, *arguments: object) -> str:
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def timed(label: str, script: str, *arguments: object) -> dict[str, float]:
    line = run(script, *arguments).splitlines()[-1]
    print(f"{label}: {line}", flush=True)
    return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="settings for Relax")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--trl-steps", type=int, default=3)
    args = parser.parse_args()

    workload = WORKLOADS[args.workload]
    with tempfile.TemporaryDirectory() as folder:
        run("workloads.py", args.workload, folder, "--shape", "small" if args.workload == "cpu" else "qwen3-0.6b")
        relax = timed("Relax", "time_relax.py", folder, *args.overrides)
        trl = {
            size: timed(
                f"TRL, micro-batch {size}", "time_trl.py", folder, f"--micro-batch={size}", f"--steps={args.trl_steps}"
            )
            for size in args.trl_micro_batches
        }
        best = max(trl, key=lambda size: trl[size]["tokens_per_s"])
        tokens = best * (sum(workload.prompt_tokens) // 2 + workload.mean_reply_tokens)
        budget = f"backend.micro_batch_tokens={tokens}"
        matched = timed(f"Relax, {budget}", "time_relax.py", folder, *args.overrides, budget)
    print(f"{relax['tokens_per_s'] / trl[best]['tokens_per_s']:.1f}x TRL's best reply tokens per second")
    print(f"{matched['peak_gib'] / trl[best]['peak_gib']:.2f}x its peak memory at the same micro-batch size")


if __name__ == "__main__":
    main()
