import json
import os
import subprocess
import sys

import pytest

REWARD = "def reward(response_ids):\n    return sum(token % 2 for token in response_ids) / len(response_ids)\n"


class Sandbox:
    """A working folder whose commands also see the packages installed in it. The environment stays as it is."""

    def __init__(self, folder):
        self.folder, self.site = folder, folder / "site"

    def python(self, *arguments):
        path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        # -P keeps the sources in the working folder off the import path.
        done = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def relax(self, *arguments):
        return self.python("-m", "relax_core", *arguments)

    def install(self, *packages):
        offline = ["--no-deps", "--no-build-isolation", "--no-index"]
        self.python("-m", "pip", "install", *offline, "--target", self.site, *packages)

    def pytest(self, *packages):
        """Run the packages' tests against their installed copies, under none of their own settings."""
        (self.folder / "pytest.ini").write_text("[pytest]\naddopts = -p no:cacheprovider\n")
        return self.python("-m", "pytest", "-c", "pytest.ini", *(package / "tests" for package in packages))

    def train(self, *settings):
        """Reward the share of odd token ids, and return each step's metrics."""
        (self.folder / "reward.py").write_text(REWARD)
        (self.folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {i}"}) + "\n" for i in range(8)))
        sizes = ["rollout.prompts_per_step=4", "rollout.group_size=8", "rollout.max_tokens=4"]
        self.relax("train", "data.path=rows.jsonl", "reward.name=reward.py:reward", "run.dir=run", *sizes, *settings)
        return [json.loads(line) for line in (self.folder / "run/metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    return Sandbox(tmp_path_factory.mktemp("sandbox"))
