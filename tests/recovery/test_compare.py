import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file


def edit_line(path, index, change):
    lines = [json.loads(line) for line in path.open()]
    change(lines[index])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_compare_names_the_first_difference(relax, rl, tmp_path):
    relax("train", *rl, "run.steps=3", "eval.holdout=2")
    run, copy = tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "copy")
    edit_line(copy / "metrics.jsonl", 0, lambda line: line.update({"time/step": 9.0}))
    assert "equal" in relax("compare", run, copy)

    weights = load_file(run / "model/model.safetensors")
    weights["model.norm.weight"][0] = weights["model.norm.weight"][0].nextafter(torch.tensor(9.0))
    save_file(weights, copy / "model/model.safetensors")
    assert "model, model.norm.weight: differs" in relax("compare", run, copy, code=1)
    edit_line(copy / "eval.jsonl", 1, lambda line: line.update(extra=1))
    assert "step 3, eval.jsonl, extra: nothing against 1" in relax("compare", run, copy, code=1)
    (copy / "rollouts/step-000003.jsonl").unlink()
    assert "step 3, rollouts/step-000003.jsonl" in relax("compare", run, copy, code=1)
    edit_line(copy / "metrics.jsonl", 1, lambda line: line.update(loss=line["loss"] + 1e-12))
    assert "step 2, metrics.jsonl, loss" in relax("compare", run, copy, code=1)
    edit_line(copy / "rollouts/step-000002.jsonl", 1, lambda line: line["replies"][2]["ids"].append(0))
    assert "step-000002.jsonl[1], replies[2], ids" in relax("compare", run, copy, code=1)
    assert "not a run folder" in relax("compare", run, tmp_path, code=2)


def test_runs_without_a_model_are_compared_by_their_checkpoints(relax, sft, tmp_path):
    runs = [tmp_path / "plain", tmp_path / "decayed"]
    for run, decay in zip(runs, (0, 0.5), strict=True):
        relax("train", *sft, "run.steps=1", f"optim.weight_decay={decay}", f"run.dir={run}")
        shutil.rmtree(run / "model")
    assert "the checkpoint of step 1, model/weights/" in relax("compare", *runs, code=1)
    shutil.rmtree(runs[0] / "checkpoints")
    assert "no weights to compare" in relax("compare", *runs, code=2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [[], ["rollout.staleness=2", "rollout.top_p=0.9"]], ids=["sync", "async"])
def test_a_deterministic_gpu_run_repeats_and_resumes(rl, relax, tiny, settings, tmp_path):
    """Each run is a new process with an empty compiler cache, so that a kernel chosen by timing would show."""
    model = tiny("qwen3", hidden_size=512, intermediate_size=1024, head_dim=64, initializer_range=0.05)
    sizes = ["rollout.group_size=8", "rollout.max_tokens=200", "optim.lr=1e-4", "checkpoint.every=2"]
    command = [sys.executable, "-m", "relax_core", "train", *rl, *settings, *sizes]
    command += [f"model.path={model}", "model.dtype=bfloat16", "model.compile=true"]

    def train(folder, cache):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache)}
        return subprocess.run([*command, f"run.dir={tmp_path / folder}"], env=environment, timeout=600).returncode

    assert train("unbroken", "first") == 0
    (tmp_path / "fail-4").touch()
    assert train("run", "second") == 1
    (tmp_path / "fail-4").unlink()
    assert train("run", "third") == 0
    relax("compare", tmp_path / "run", tmp_path / "unbroken")
