"""Only child processes connect to Ray, so that all of them have the environment that keeps it on loopback."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from relax_core.testing.tiny import write_tiny_model

HERE = Path(__file__).parent

# Waits in the step that a file names, so that a test can act at a known point of a run. A row's label is its step.
GATED_REWARD = """
import time
from pathlib import Path

def share(response_ids, label):
    here = Path(__file__).parent
    while (here / f"hold-{label}").exists():
        (here / f"reached-{label}").touch()
        time.sleep(0.05)
    return sum(token % 2 for token in response_ids) / len(response_ids)
"""


class Dialogue:
    """A script of this folder, which answers each line with a line."""

    def __init__(self, script, arguments, environment):
        command = [sys.executable, str(HERE / script), *map(str, arguments)]
        self.process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.greeting = self._line()

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return self._line()

    def close(self):
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(60)
        self.process.stdout.close()

    def _line(self):
        line = self.process.stdout.readline()
        assert line, "the script has ended"
        return line.strip()


class Command:
    """`relax` in a process of its own."""

    def __init__(self, arguments, environment, log):
        self._log = log
        with log.open("w") as output:
            command = [sys.executable, "-m", "relax_core", *map(str, arguments)]
            self.process = psutil.Popen(command, stdout=output, stderr=output, env=environment, cwd=log.parent)

    @property
    def printed(self):
        return self._log.read_text()

    def until(self, condition):
        for _ in range(3000):
            if condition():
                return
            assert self.process.poll() is None, self.printed
            time.sleep(0.1)
        pytest.fail(self.printed)

    def ends_with(self, code):
        assert self.process.wait(600) == code, self.printed
        return self.printed


class Cluster:
    def __init__(self, gpus, folder, stack):
        self._folder, self._stack, self._commands = folder, stack, 0
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TORCHIND"))}
        self.environment = inherited | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Short, since it holds Unix sockets.
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)),
            "OMP_NUM_THREADS": "1",
        }
        self.nodes = self.script("pretend_cluster.py", *gpus)
        self.environment |= {"RAY_ADDRESS": self.nodes.greeting, "CUDA_VISIBLE_DEVICES": ""}

    def script(self, name, *arguments, **variables):
        dialogue = Dialogue(name, arguments, self.environment | variables)
        self._stack.callback(dialogue.close)
        return dialogue

    def relax(self, *arguments, **variables):
        self._commands += 1
        command = Command(arguments, self.environment | variables, self._folder / f"log-{self._commands}")
        self._stack.callback(_kill, command.process)
        return command

    def processes(self):
        return [process for process in self.nodes.process.children(recursive=True) if _is_alive(process)]

    def ranks(self):
        found = {}
        for process in self.processes():
            with suppress(psutil.Error):
                if process.environ().get("RELAX_LAUNCHER_PID") == str(process.ppid()):
                    found[int(process.environ()["RANK"])] = process
        return found

    @staticmethod
    def node_of(process):
        raylet = next(parent for parent in process.parents() if parent.name() == "raylet")
        return next(word for word in raylet.cmdline() if word.startswith("--node_id=")).partition("=")[2]

    @staticmethod
    def assert_all_end(processes):
        for _ in range(300):
            if not (processes := list(filter(_is_alive, processes))):
                break
            time.sleep(0.1)
        assert not processes


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
        process.wait()


@pytest.fixture
def start_cluster(tmp_path):
    """Takes the number of GPUs of each node. The first is the head."""
    if sys.platform != "linux":
        pytest.skip("Ray has clusters on Linux only")
    with ExitStack() as stack:
        yield lambda *gpus: Cluster(gpus, tmp_path, stack)


@pytest.fixture
def settings(tmp_path):
    """Five steps of RL on a tiny model."""
    (tmp_path / "gated.py").write_text(GATED_REWARD)
    rows = [{"prompt": f"What is {number}?", "label": number // 4 + 1} for number in range(32)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "model").mkdir()
    return [
        f"model.path={write_tiny_model(tmp_path / 'model', 'qwen3')}", "model.dtype=float32", "model.compile=false",
        f"data.path={tmp_path}/rows.jsonl", "data.order=file", f"reward.name={tmp_path}/gated.py:share",
        "reward.workers=1", "rollout.prompts_per_step=4", "rollout.group_size=4", "rollout.max_tokens=6",
        "optim.lr=0.01", "run.steps=5", f"run.dir={tmp_path}/run", "launcher.name=ray",
    ]  # fmt: skip


@pytest.fixture
def held_in(tmp_path):
    """`with held_in(step) as is_reached`: a run waits in that step until the block ends."""

    @contextmanager
    def hold(step):
        (tmp_path / f"hold-{step}").touch()
        try:
            yield (tmp_path / f"reached-{step}").exists
        finally:
            (tmp_path / f"hold-{step}").unlink()

    return hold
