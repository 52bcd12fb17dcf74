"""Kills runs with SIGKILL at seeded random moments, lets each go on, and compares it with the unbroken run.

python tests/recovery/chaos.py FOLDER [--kills 50] [--seed 0] [--jobs 1]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relax_core.compare import first_difference
from relax_core.testing.tiny import write_tiny_model

RL = [
    "reward.name=odd.py:share", "reward.workers=1", "rollout.prompts_per_step=4", "rollout.group_size=4",
    "rollout.max_tokens=12",
]  # fmt: skip
SFT = ["task.name=sft", "task.batch_size=5"]
SYNC = [*RL, "estimator.name=gae", "loss.kl_coef=0.1"]
ASYNC = [*RL, "rollout.staleness=2", "rollout.overlap=true"]
RUNS = {
    "sft-1": SFT,
    "async-2": [*ASYNC, "run.ranks=2", "backend.replicas=2"],
    "sync-1": SYNC,
    "sft-2": [*SFT, "run.ranks=2"],
    "async-1": ASYNC,
    "sync-2": [*SYNC, "run.ranks=2"],
}
COMMON = [
    "model.path=model", "data.path=rows.jsonl", "run.steps=8", "optim.lr=0.01", "optim.schedule=cosine",
    "eval.holdout=3", "eval.every=3", "checkpoint.every=2", "checkpoint.keep=1",
]  # fmt: skip
WEIGHTS = {"sampling": 3, "backward": 3, "saving": 3, "rotating": 2, "updating": 1, "logging": 1, "exporting": 1}


def prepare(folder):
    write_tiny_model(folder / "model")
    rows = [{"prompt": f"{a} plus {b}?", "completion": str(a + b)} for a in range(4) for b in range(5)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "odd.py").write_text("def share(response_ids):\n    return sum(token % 2 for token in response_ids)\n")


def train(folder, kind, name, plan):
    """The exit code, and all that was printed. The pipe closes only once every child process has ended."""
    paths = [str(Path(__file__).resolve().parent / "tripwire"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["CHAOS_PLAN"] = json.dumps(plan | {"note": str(folder / f"{name}.note")})
    command = [sys.executable, "-m", "relax_core", "train", *COMMON, *RUNS[kind], f"run.dir={name}"]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | environment, timeout=900, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    with (folder / f"{name}.log").open("a") as log:
        log.write(result.stdout)
    return result.returncode, result.stdout


def run_unbroken(folder, kind):
    """How many calls each rank makes in each phase."""
    code, printed = train(folder, kind, kind, {})
    assert code == 0, printed
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{kind}.[0-9]"))]


def choose_moment(calls, chance):
    phases = [phase for phase in WEIGHTS if phase in calls[0]]
    phase = chance.choices(phases, [WEIGHTS[phase] for phase in phases])[0]
    rank = chance.choice([rank for rank, counts in enumerate(calls) if phase in counts])
    # Short of the very end, as the count varies a little from run to run.
    call = 1 + int(0.95 * chance.random() * calls[rank][phase])
    return {"phase": phase, "rank": rank, "call": call, "launcher": len(calls) > 1 and chance.random() < 0.5}


def kill_and_compare(folder, number, kind, moment):
    name = f"kill-{number}"
    code, printed = train(folder, kind, name, moment)
    if code == -9:  # Otherwise the launcher has replaced the rank itself.
        code, printed = train(folder, kind, name, moment)
    if not (folder / f"{name}.note").exists():
        fault = "the moment never came"
    else:
        fault = f"exit code {code}" if code else first_difference(folder / kind, folder / name)
    victim = "the launcher" if moment["launcher"] else "the rank"
    resumed = re.findall(r"Resuming after step (\d+)", printed) or [0]
    about = f"killed {victim} in {moment['phase']} on rank {moment['rank']}, went on from step {resumed[-1]}"
    print(f"{number:>2} {kind:<7} {about}: {fault or 'equal'}", flush=True)
    return not fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs and their logs")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parsed = parser.parse_args()
    folder, chance = parsed.folder.resolve(), random.Random(parsed.seed)
    folder.mkdir(parents=True)
    prepare(folder)
    kinds = [list(RUNS)[number % len(RUNS)] for number in range(parsed.kills)]
    with ThreadPoolExecutor(parsed.jobs) as jobs:
        distinct = kinds[: len(RUNS)]
        calls = dict(zip(distinct, jobs.map(lambda kind: run_unbroken(folder, kind), distinct), strict=True))
        kills = [(number, kind, choose_moment(calls[kind], chance)) for number, kind in enumerate(kinds, 1)]
        equal = sum(jobs.map(lambda kill: kill_and_compare(folder, *kill), kills))
    print(f"{equal} of {parsed.kills} killed runs ended equal to the unbroken one.")
    return equal != parsed.kills


if __name__ == "__main__":
    sys.exit(main())
