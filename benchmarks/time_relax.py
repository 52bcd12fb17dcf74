"""Time `relax train` on a folder written by workloads.py, and print one line of JSON.

python time_relax.py DIR [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import psutil

from relax_core.cli import main as relax


def main() -> None:
    folder, overrides = Path(sys.argv[1]), sys.argv[2:]
    workload = json.loads((folder / "workload.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        code = relax([
            "train", f"model.path={folder / 'model'}", f"data.path={folder / 'prompts.jsonl'}", f"run.dir={run}",
            f"reward.name={Path(__file__).with_name('rewards.py')}:checksum", "optim.lr=1e-9", "run.steps=6",
            f"rollout.prompts_per_step={workload['prompts_per_step']}", f"rollout.group_size={workload['group_size']}",
            f"rollout.max_tokens={workload['max_reply_tokens']}", "checkpoint.every=0", *overrides,
        ])  # fmt: skip
        if code:
            sys.exit(code)
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        # From the clock of each step's file, so that what happens between two steps counts too.
        stepped_at = [path.stat().st_mtime for path in sorted((run / "rollouts").glob("step-*"))]
        staleness = max(step["staleness/max"] for step in steps)

    from measure import report

    # An async run's last steps have nothing left to sample, and would flatter it.
    steps, stepped_at = steps[: len(steps) - staleness], stepped_at[: len(steps) - staleness]
    report(
        psutil.Process().create_time(),
        stepped_at,
        [step["tokens/reply"] for step in steps],
        rollout_s_per_step=round(fmean(step["time/rollout"] for step in steps[1:]), 3),
        logprob_gap=float(f"{fmean(step['logprob_gap'] for step in steps):.2g}"),
    )


if __name__ == "__main__":
    main()
