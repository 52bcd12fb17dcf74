"""Signals, and ranks that die or hang, on real processes."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture
def held(start, rl, tmp_path):
    """Starts a run, and returns it while it waits in step 3."""

    def run(*settings, **options):
        (tmp_path / "hold-3").touch()
        running = start(*rl, *settings, **options)
        running.until((tmp_path / "reached-3").exists)
        return running

    return run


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


@pytest.mark.slow
@pytest.mark.parametrize(("number", "settings"), [(signal.SIGTERM, []), (signal.SIGINT, ["run.ranks=2"])])
def test_a_signal_saves_the_step_and_the_run_goes_on_unchanged(held, start, rl, relax, number, settings, tmp_path):
    running = held(*settings)
    # A scheduler sends SIGTERM to every process of a job.
    for process in [running.process, *(running.process.children(recursive=True) if number == signal.SIGTERM else [])]:
        process.send_signal(number)
    running.until(lambda: "Stopping after this step" in running.printed)
    (tmp_path / "hold-3").unlink()
    printed = running.ends_with(128 + number)
    assert "saved step 3" in printed and "Traceback" not in printed

    def train(*more):
        return start(*rl, *settings, *more).ends_with(0) if settings else relax("train", *rl, *more)

    assert "Resuming after step 3" in train()
    train(f"run.dir={tmp_path}/unbroken")
    relax("compare", tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_ctrl_c_saves_although_it_ended_the_reader_of_the_output(sft, tmp_path):
    command = [sys.executable, "-m", "relax_core", "train", *sft, "run.steps=100000", "checkpoint.every=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if "tokens/s" in line)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        process.wait(120)
    steps = len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert os.listdir(tmp_path / "run" / "checkpoints") == [f"step-{steps:06d}"]


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all(held, tmp_path):
    running = held("run.ranks=2")
    running.rank(1).terminate()
    (tmp_path / "hold-3").unlink()
    assert "saved step 3" in running.ends_with(128 + signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["run.ranks=2"]], ids=["alone", "launched"])
def test_a_second_ctrl_c_ends_the_run_at_once(held, settings):
    running = held(*settings)
    children = running.process.children(recursive=True)
    running.process.send_signal(signal.SIGINT)
    running.until(lambda: "Stopping after this step" in running.printed)
    running.process.send_signal(signal.SIGINT)
    running.ends_with(128 + signal.SIGINT if settings else -signal.SIGINT)
    assert_all_end(children)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "launcher"), [(["run.ranks=2"], []), ([], TORCHRUN)], ids=["relax", "torchrun"])
def test_no_rank_or_reward_worker_outlives_sigkill(held, settings, launcher):
    running = held(*settings, launcher=launcher)
    children = running.process.children(recursive=True)
    assert len(children) >= 4
    if not launcher:
        sockets = [socket for process in (running.process, *children) for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    running.process.kill()
    assert_all_end(children)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "settings"),
    [
        (1, signal.SIGKILL, ["run.ranks=2", "checkpoint.every=1"]),
        (0, signal.SIGKILL, ["run.ranks=4", "backend.replicas=2"]),
        (1, signal.SIGSTOP, ["run.ranks=2", "backend.replicas=2", "run.timeout=30"]),
    ],
    ids=["dead", "dead with replicas", "hung with replicas"],
)
def test_a_lost_rank_is_replaced(held, start, rl, relax, victim, number, settings, tmp_path):
    running = held(*settings)
    running.rank(victim).send_signal(number)
    (tmp_path / "hold-3").unlink()
    printed = running.ends_with(0)
    assert printed.count("Starting the ranks again") == 1
    assert ("Resuming after step 2" if "backend.replicas=2" in settings else "Resuming") in printed
    start(*rl, *settings, f"run.dir={tmp_path}/unbroken").ends_with(0)
    relax("compare", tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_torchrun_replaces_a_rank_too(held, tmp_path):
    running = held("backend.replicas=2", "run.timeout=60", launcher=[*TORCHRUN, "--max-restarts=1"])
    running.rank(1).kill()
    (tmp_path / "hold-3").unlink()
    assert "Resuming after step 2" in running.ends_with(0)


@pytest.mark.slow
def test_a_survivor_that_is_busy_still_hands_over_its_state(held, tmp_path):
    running = held("run.ranks=2", "backend.replicas=2")
    running.rank(0).kill()
    running.until((tmp_path / "run/checkpoints/.step-000002.rescued/rank-00001.safetensors").exists)
    (tmp_path / "hold-3").unlink()
    assert "Resuming after step 2" in running.ends_with(0)
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-000002", "step-000005"]


@pytest.mark.slow
def test_a_mistake_is_not_retried_and_a_lasting_failure_is_given_up(start, rl, tmp_path):
    printed = start(*rl, "run.ranks=2", "data.path=absent.jsonl").ends_with(2)
    assert "again" not in printed and printed.count("absent.jsonl") == 1
    (tmp_path / "fail-2").touch()
    printed = start(*rl, "run.ranks=1").ends_with(1)
    assert "3 restarts got no further than step 1" in printed
