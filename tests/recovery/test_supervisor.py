"""When a launcher starts its ranks again. Shell commands take their place."""

import signal
import subprocess

import pytest

from relax_core import RunError
from relax_core.config import Config
from relax_core.errors import Stopped
from relax_core.launcher import Supervisor
from relax_core.stopping import SIGNALS


class Shell:
    def __init__(self, command, folder):
        self._process = subprocess.Popen(command, shell=True, cwd=folder)

    def codes(self):
        return {0: self._process.poll()}

    def send(self, number):
        self._process.send_signal(number)


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Takes a command for each start, and sees that all are used."""
    monkeypatch.setattr("relax_core.launcher.POLL_SECONDS", 0.005)
    config, handlers = Config(), {number: signal.getsignal(number) for number in SIGNALS}
    config.run.dir, left = str(tmp_path), []

    def run(*commands):
        left.extend(commands)
        return Supervisor(config, "127.0.0.1", lambda _: Shell(left.pop(0), tmp_path)).run()

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert not left


FAIL, STEP_AND_FAIL = "exit 1", "echo {} >> metrics.jsonl; exit 1"


def test_a_lasting_failure_is_given_up(supervise):
    with pytest.raises(RunError, match="3 restarts got no further than step 1: rank 0 exited with 1"):
        supervise(STEP_AND_FAIL, FAIL, FAIL, FAIL)


def test_a_new_step_earns_more_restarts(supervise):
    assert supervise(FAIL, "kill -KILL $$", FAIL, STEP_AND_FAIL, FAIL, FAIL, "exit 0") == 0


def test_ranks_that_a_signal_ends_before_they_can_obey_it_stay_down(supervise):
    with pytest.raises(Stopped):
        supervise("sleep 0.2; kill -TERM $PPID; exec sleep 60")
