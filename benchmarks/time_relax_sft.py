"""Time `relax train task.name=sft` on a folder written by chats.py, and print one line of JSON.

python time_relax_sft.py DIR [key=value ...]
"""

import json
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import psutil

from relax_core.cli import main as relax

# Dense bfloat16, from the data sheets of the H100 SXM and the H200.
PEAK_FLOPS = 989e12


def main() -> None:
    folder, overrides = Path(sys.argv[1]), sys.argv[2:]
    with tempfile.TemporaryDirectory() as run:
        code = relax([
            "train", "task.name=sft", f"model.path={folder / 'model'}", f"data.path={folder / 'chats.jsonl'}",
            f"run.dir={run}", "task.batch_size=128", "run.steps=21", "checkpoint.every=0", *overrides,
        ])  # fmt: skip
        if code:
            sys.exit(code)
        metrics = Path(run, "metrics.jsonl")
        steps, ended = [json.loads(line) for line in metrics.read_text().splitlines()], metrics.stat().st_mtime

    import torch
    from measure import report

    seconds, tokens = [step["time/step"] for step in steps[1:]], [step["tokens/trained"] for step in steps]
    others = {"data_wait": round(sum(step["time/data"] for step in steps[1:]) / sum(seconds), 4)}
    if torch.cuda.is_available():
        flops = json.loads((folder / "workload.json").read_text())["flops_per_trained_token"] * sum(tokens[1:])
        others["mfu"] = round(flops / sum(seconds) / PEAK_FLOPS, 3)
    report(psutil.Process().create_time(), list(accumulate(seconds, initial=ended - sum(seconds))), tokens, **others)


if __name__ == "__main__":
    main()
