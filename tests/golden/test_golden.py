"""Short runs against their recorded metrics. After an intended change, `scripts/record-golden` records them again."""

import json
import math
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

CURVES = Path(__file__).parent / "curves"
SFT = ("task.name=sft", "task.batch_size=8", "optim.schedule=cosine", "optim.warmup_steps=2", "optim.weight_decay=0.1")
RL = ("rollout.prompts_per_step=4", "rollout.group_size=4", "rollout.max_tokens=6", "rollout.temperature=0.8")
RUNS = {
    "sft": ("llama", *SFT),
    "rl": ("qwen3", *RL),
    "rl_async": ("qwen3", *RL, "rollout.staleness=1", "optim.minibatches=2"),
}
# Some metrics, such as an on-policy loss, are rounding noise around 0.
NOISE = 1e-5


def tolerance(step):
    """Relative. Rounding differs between processors, and each update carries the difference on."""
    return 1e-3 if step <= 1 else 1e-2 if step <= 5 else 2e-2


def differences(recorded, measured):
    """Both map a metric's name to its value at each step."""
    found = [f"{name} is missing" for name in recorded.keys() - measured.keys()]
    found += [f"{name} is not recorded" for name in measured.keys() - recorded.keys()]
    for name in recorded.keys() & measured.keys():
        for step in recorded[name] | measured[name]:
            expected, value = recorded[name].get(step), measured[name].get(step)
            if None in (expected, value) or not abs(value - expected) <= tolerance(int(step)) * abs(expected) + NOISE:
                found.append(f"{name} at step {step} is {value}, not {expected}")
    return sorted(found)


def curves_of(run):
    curves = {}
    for log, prefix in (("metrics.jsonl", ""), ("eval.jsonl", "eval/")):
        for line in run.lines(log):
            for name, value in line.items():
                if name != "step" and not name.startswith("time/"):
                    curves.setdefault(prefix + name, {})[str(line["step"])] = value
    return curves


def record(curves, path):
    """A line for each metric, so that a diff names those that moved."""
    rounded = {name: {step: float(f"{value:.6g}") for step, value in curve.items()} for name, curve in curves.items()}
    lines = [f'  "{name}": {json.dumps(rounded[name])}' for name in sorted(rounded)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def with_portable_weights(model, folder):
    """torch's normal numbers depend on the processor, and the order of initialisation on transformers' version."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        drawn = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.3, 0.3, weight.shape)
        weights[name] = (drawn + ("norm" in name)).astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def run_settings(tmp_path):
    sums = [(f"{a} plus {b}?", f"{a + b}" + "!" * a) for a in range(6) for b in range(6)]
    rows = "".join(json.dumps({"prompt": prompt, "response": reply}) + "\n" for prompt, reply in sums)
    (tmp_path / "rows.jsonl").write_text(rows)
    (tmp_path / "odd.py").write_text(
        "def share(response_ids):\n    return sum(token % 2 for token in response_ids) / len(response_ids)\n"
    )
    return [f"data.path={tmp_path}/rows.jsonl", "optim.lr=0.003", "run.steps=10", "eval.holdout=4", "eval.every=5"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the curves are a CPU's: set CUDA_VISIBLE_DEVICES=")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_follows_its_curves(train, tiny, tmp_path, name):
    kind, *settings = RUNS[name]
    if "task.name=sft" not in settings:
        settings += [f"reward.name={tmp_path}/odd.py:share", "reward.workers=1"]
    measured = curves_of(train(f"model.path={with_portable_weights(tiny(kind), tmp_path / 'base')}", *settings))
    path = CURVES / f"{name}.json"
    if os.environ.get("RELAX_RECORD_GOLDEN"):
        record(measured, path)
    found = differences(json.loads(path.read_text()), measured)
    assert not found, "\n".join([*found, "If this is intended, run scripts/record-golden."])


@pytest.mark.parametrize(("step", "allowed"), [("1", 1e-3), ("2", 1e-2), ("5", 1e-2), ("6", 2e-2)])
def test_the_tolerance_widens_with_the_step(step, allowed):
    recorded = {"loss": {step: -2.0}}
    assert not differences(recorded, {"loss": {step: -2 * (1 + 0.9 * allowed)}})
    assert differences(recorded, {"loss": {step: -2 * (1 + 1.1 * allowed)}})


@pytest.mark.parametrize(
    "measured",
    [
        {},
        {"loss": {"1": 2.0, "2": 1.0}, "extra": {"1": 0.0}},
        {"loss": {"1": 2.0}},
        {"loss": {"1": 2.0, "2": 1.0, "3": 1.0}},
        {"loss": {"1": 2.0, "2": None}},
        {"loss": {"1": 2.0, "2": math.nan}},
    ],
)
def test_a_missing_or_extra_value_fails(measured):
    assert len(differences({"loss": {"1": 2.0, "2": 1.0}}, measured)) == 1
