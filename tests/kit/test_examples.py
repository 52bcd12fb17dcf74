"""The example plugins work as a stranger would install them, with no change to the core."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import yaml

EXAMPLES = [Path(__file__).parents[2] / "examples" / name for name in ("relax_sprig", "relax_win_rate")]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def installed(sandbox):
    sandbox.install(*EXAMPLES)


def test_their_own_tests_pass(sandbox):
    assert " passed" in sandbox.pytest(*EXAMPLES)


def test_training_with_both_raises_the_reward(sandbox):
    sandbox.python("-m", "relax_sprig", "sprig-tiny")
    metrics = sandbox.train("model.path=sprig-tiny", "estimator.name=win_rate", "run.steps=30", "optim.lr=1e-2")

    rewards = [line["reward/mean"] for line in metrics]
    assert fmean(rewards[:3]) < 0.65 and fmean(rewards[-3:]) > 0.85
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    config = yaml.safe_load((sandbox.folder / "run/config.yaml").read_text())
    assert (config["bridge"]["name"], config["estimator"]["name"]) == ("sprig", "win_rate")
    assert json.loads(sandbox.relax("eval", "run"))["reward/mean"] > 0.85
