"""Signals, and ranks that die or hang, on real processes."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
# A hung rank ignores SIGTERM, so the launcher waits out the survivors' whole time.
IMPATIENT = [
    "-c",
    "import sys; from relax_core import cli, launcher; launcher.GRACE_SECONDS = 10; sys.exit(cli.main(sys.argv[3:]))",
]

pytestmark = pytest.mark.slow


@pytest.fixture
def hold(tmp_path):
    """`hold(step)` frees any other step, and returns a function that says whether a run is waiting in this one."""

    def move(step=None):
        (tmp_path / f"reached-{step}").unlink(missing_ok=True)
        (tmp_path / f"hold-{step}").touch()
        for other in set(tmp_path.glob("hold-*")) - {tmp_path / f"hold-{step}"}:
            other.unlink()
        return (tmp_path / f"reached-{step}").exists

    return move


@pytest.fixture
def held(start, rl, hold):
    """Starts a run, and returns it while it waits in a step."""

    def run(step, *settings, **options):
        is_reached = hold(step)
        running = start(*rl, *settings, **options)
        running.until(is_reached)
        return running

    return run


@pytest.fixture
def assert_as_if_unbroken(start, rl, relax, tmp_path):
    def check(*settings):
        start(*rl, *settings, f"run.dir={tmp_path}/unbroken").ends_with(0)
        relax("compare", tmp_path / "run", tmp_path / "unbroken")

    return check


def assert_all_end(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(600):
        if not (processes := list(filter(alive, processes))):
            break
        time.sleep(0.05)
    assert not processes


def press_ctrl_c(running):
    running.process.send_signal(signal.SIGINT)
    running.until(lambda: "Stopping after this step" in running.printed)


def assert_second_ctrl_c_ends(running, code):
    children = running.process.children(recursive=True)
    press_ctrl_c(running)
    running.process.send_signal(signal.SIGINT)
    running.ends_with(code)
    assert_all_end(children)


def assert_nothing_outlives_sigkill(running):
    children = running.process.children(recursive=True)
    assert len(children) >= 4  # two ranks, each with a reward worker
    running.process.kill()
    assert_all_end(children)


def test_sigterm_saves_the_step_and_the_run_goes_on_unchanged(held, hold, rl, relax, tmp_path):
    running = held(3)
    # A scheduler sends it to every process of a job.
    for process in [running.process, *running.process.children(recursive=True)]:
        process.terminate()
    running.until(lambda: "Stopping after this step" in running.printed)
    hold()
    printed = running.ends_with(128 + signal.SIGTERM)
    assert "saved step 3" in printed and "Traceback" not in printed
    assert "Resuming after step 3" in relax("train", *rl)
    relax("train", *rl, f"run.dir={tmp_path}/unbroken")
    relax("compare", tmp_path / "run", tmp_path / "unbroken")


def test_ctrl_c_saves_although_it_ended_the_reader_of_the_output(sft, tmp_path):
    command = [sys.executable, "-m", "relax_core", "train", *sft, "run.steps=100000", "checkpoint.every=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if "tokens/s" in line)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        process.wait(120)
    steps = len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert os.listdir(tmp_path / "run" / "checkpoints") == [f"step-{steps:06d}"]


def test_a_second_ctrl_c_ends_the_run_at_once(held):
    assert_second_ctrl_c_ends(held(1), -signal.SIGINT)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_data_workers_end_with_the_run_and_not_before(start, sft, number):
    running = start(*sft, "task.workers=2", "run.steps=100000", "checkpoint.every=0")
    running.until(lambda: "tokens/s" in running.printed)
    children = running.process.children(recursive=True)
    assert len(children) >= 2
    if number == signal.SIGTERM:
        for child in children:
            child.terminate()
        steps = running.printed.count("tokens/s")
        running.until(lambda: running.printed.count("tokens/s") > steps + 20)
    running.process.send_signal(number)
    running.ends_with(128 + number if number == signal.SIGTERM else -number)
    assert_all_end(children)


def test_two_ranks_that_are_stopped_in_every_way_end_unchanged(held, hold, assert_as_if_unbroken):
    press_ctrl_c(running := held(1, "run.ranks=2"))
    hold()
    printed = running.ends_with(128 + signal.SIGINT)
    assert "saved step 1" in printed and "Traceback" not in printed

    # A signal to one rank stops all.
    running = held(2, "run.ranks=2")
    running.rank(1).terminate()
    hold()
    printed = running.ends_with(128 + signal.SIGTERM)
    assert "Resuming after step 1" in printed and "saved step 2" in printed

    assert_second_ctrl_c_ends(held(3, "run.ranks=2"), 128 + signal.SIGINT)

    running = held(3, "run.ranks=2")
    processes = [running.process, *running.process.children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert_nothing_outlives_sigkill(running)

    running = held(5, "run.ranks=2", "checkpoint.every=1")
    running.rank(1).kill()
    hold()
    printed = running.ends_with(0)
    assert printed.count("Starting the ranks again") == 1 and printed.count("Resuming") == 2
    assert_as_if_unbroken("run.ranks=2", "checkpoint.every=1")


def test_sharded_replicas_hand_over_the_state_of_a_dead_rank(held, hold, assert_as_if_unbroken):
    running = held(3, *(settings := ["run.ranks=4", "backend.replicas=2"]))
    running.rank(0).kill()
    hold()
    printed = running.ends_with(0)
    assert printed.count("Starting the ranks again") == 1 and "Resuming after step 2" in printed
    assert_as_if_unbroken(*settings)


def test_a_survivor_hands_over_its_state_while_busy_and_beside_a_hung_rank(held, hold, assert_as_if_unbroken, tmp_path):
    settings = ["run.ranks=2", "backend.replicas=2", "run.timeout=20"]
    running, checkpoints = held(2, *settings, launcher=IMPATIENT), tmp_path / "run" / "checkpoints"
    running.rank(0).kill()
    running.until((checkpoints / ".step-000001.rescued" / "rank-00001.safetensors").exists)
    running.until(hold(4))
    running.rank(1).suspend()
    hold()
    printed = running.ends_with(0)
    assert printed.count("Starting the ranks again") == 2
    assert "Resuming after step 1" in printed and "Resuming after step 3" in printed
    assert sorted(os.listdir(checkpoints)) == ["step-000003", "step-000005"]
    assert_as_if_unbroken(*settings)


def test_torchrun_replaces_a_rank_too_and_its_ranks_end_with_it(held, hold):
    running = held(3, "backend.replicas=2", "run.timeout=60", launcher=[*TORCHRUN, "--max-restarts=1"])
    running.rank(1).kill()
    running.until(hold(5))
    assert "Resuming after step 2" in running.printed
    assert_nothing_outlives_sigkill(running)


def test_a_mistake_is_told_once_and_not_retried(start, rl):
    printed = start(*rl, "run.ranks=2", "data.path=absent.jsonl").ends_with(2)
    assert "again" not in printed and printed.count("absent.jsonl") == 1
