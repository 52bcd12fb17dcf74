"""Measure how long a save stalls training, against saves that block, and print one line of JSON.

python benchmarks/checkpoints.py model.path=HuggingFaceTB/SmolLM2-135M-Instruct run.dir=NEW_FOLDER
"""

import json
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch.distributed.checkpoint as dcp

from relax_core.checkpoints.saver import Saver
from relax_core.config_parser import load_config
from relax_core.job import Job
from relax_core.run_folder import RunFolder

ROUNDS = 6
seconds: defaultdict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name].append(time.perf_counter() - started)


def main(overrides: list[str], data: Path) -> None:
    data.write_text("".join(json.dumps({"prompt": f"Say {n}.", "completion": str(n)}) + "\n" for n in range(64)))
    settings = ["task.name=sft", "task.batch_size=4", f"data.path={data}", "checkpoint.every=1", "run.steps=1000"]
    job = Job(load_config(None, [*settings, *overrides]))
    trainer = job.component("task").prepare(job)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with RunFolder(job, print) as folder, trainer.started():
        folder.begin(trainer)
        with Saver(job, folder, trainer) as saver:
            for step in range(1, ROUNDS + 1):
                trainer.step(step)
                with timed("blocking"):
                    with timed("stall"):
                        saver.after_step(step)
                    saver.wait()
                with timed("torch_blocking"):
                    dcp.save(trainer.state().tensors, checkpoint_id=folder.path / "torch")
                job.ranks.on_first(lambda: shutil.rmtree(folder.path / "torch"))
        size = sum(tensor.nbytes for tensor in trainer.state().tensors["model"].values())
    # The first save also allocates the host memory.
    figures = {f"{name}_s": median(values[1:]) for name, values in seconds.items()}
    figures |= {"first_stall_s": seconds["stall"][0], "stall_share": figures["stall_s"] / figures["blocking_s"]}
    if job.ranks.is_first:
        print(json.dumps({name: round(value, 3) for name, value in (figures | {"gib": size / 2**30}).items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch) / "rows.jsonl")
