import os
import subprocess
import sys
import time

import psutil
import pytest

# Each reply is the name of what the reward then does.
ACTIONS = """
    import ctypes, os, signal, subprocess, sys, time
    from pathlib import Path

    def announce():
        child = subprocess.Popen(["sleep", "60"])
        Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")

    def loop():
        announce()
        while True:
            pass

    def hang_in_c():
        announce()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ctypes.PyDLL(None).sleep(60)  # PyDLL keeps the GIL.

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    def leave():
        sys.exit(3)

    def fine():
        return 1

    def pid():
        return os.getpid()

    def nap():
        time.sleep(0.4)
        return os.getpid()

    def compute():
        started = time.process_time()
        while time.process_time() < started + 0.08:
            pass
        return os.getpid()

    def has_torch():
        return "torch" in sys.modules

    def f(response):
        return globals()[response]()
"""


@pytest.fixture
def actions(function):
    return function(ACTIONS)


@pytest.fixture
def rewards(row, replies):
    return lambda pool, *texts: [verdict.reward for verdict in pool.submit(replies(row(), *texts))()]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def announced(folder):
    """The ids of a stuck worker and of its child."""
    file = folder / "pids"
    assert eventually(lambda: file.exists() and file.read_text())
    return [int(pid) for pid in file.read_text().split()]


def all_end(pids):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(ended, pids)), 5)


@pytest.mark.parametrize("stuck", ["loop", "hang_in_c"])
def test_a_stuck_scorer_is_killed_and_the_next_call_works(scoring, actions, row, replies, rewards, tmp_path, stuck):
    pool = scoring({"name": actions, "timeout": 0.5})
    assert rewards(pool, "fine") == [1]
    started = time.monotonic()
    (verdict,) = pool.submit(replies(row(), stuck))()
    assert 0.5 < time.monotonic() - started < 2.5
    assert verdict.error == "f: no answer within reward.timeout=0.5"
    assert all_end(announced(tmp_path))
    assert rewards(pool, "fine") == [1]


def test_a_crash_fails_only_its_own_reply(scoring, actions, row, replies):
    verdicts = scoring({"name": actions, "workers": 2}).submit(replies(row(), "fine", "crash", "leave", "fine") * 2)()
    assert [verdict.reward for verdict in verdicts] == [1, None, None, 1] * 2
    assert verdicts[1].error == "f: its process died with code -9"


def test_a_worker_that_dies_while_idle_costs_no_reply(scoring, actions, rewards):
    pool = scoring({"name": actions})
    pid = int(*rewards(pool, "pid"))
    psutil.Process(pid).kill()
    assert all_end([pid])
    assert rewards(pool, "fine") == [1]


def test_closing_ends_a_busy_worker(scoring, actions, row, replies, tmp_path):
    pool = scoring({"name": actions})
    verdicts = pool.submit(replies(row(), "hang_in_c", "fine"))
    pids = announced(tmp_path)
    pool.close()
    assert all_end(pids)
    assert [verdict.error for verdict in verdicts()] == ["f: the run has ended"] * 2


def test_workers_do_not_outlive_a_killed_driver(actions, tmp_path):
    script = f"""if True:
        import pickle
        from relax_core.builtin.rewards.function import Function
        from relax_core.rewards.pool import RewardPool
        from relax_core.data.rows import Row
        from relax_core.interfaces.reward import Reply

        pool = RewardPool({{"f": pickle.dumps(Function({actions!r}))}}, 2)
        pool.submit("f", [Reply(Row("?"), "hang_in_c", [], False, 1, 1)], 60).result()
    """
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        try:
            stuck = announced(tmp_path)
            family = [process.pid for process in psutil.Process(driver.pid).children(recursive=True)]
        finally:
            driver.kill()
    assert set(stuck) < set(family)
    assert all_end(family)


def test_a_reward_that_does_not_load_in_a_worker_says_why(scoring, function, row, replies):
    name = function(f"import os\nassert os.getpid() == {os.getpid()}, 'no room'\ndef f(): ...")
    (verdict,) = scoring({"name": name}).submit(replies(row(), "a"))()
    assert "does not load in a new process" in verdict.error
    assert "no room" in verdict.error


def test_the_pool_grows_for_waiting_and_not_for_computing(scoring, actions, rewards, monkeypatch):
    monkeypatch.setattr("relax_core.rewards.pool.MAX_COMPUTING_WORKERS", 1)
    pool = scoring({"name": actions, "workers": None})
    assert len(set(rewards(pool, *["compute"] * 6))) == 1
    assert len(set(rewards(pool, *["nap"] * 12))) > 2
    assert len(set(rewards(scoring({"name": actions, "workers": 1}), "nap", "nap"))) == 1


def test_what_counts_as_a_score(scoring, function, rewards):
    pool = scoring({"name": function("import numpy\ndef f(response): return eval(response)")})
    assert rewards(pool, "True", "numpy.float32(2)", "{'score': 3, 'note': object()}") == [1, 2, 3]
    refused = ["'1'", "numpy.str_('1')", "[1]", "numpy.ones(2)", "1e999", "10**400", "{'acc': 1}"]
    assert rewards(pool, *refused) == [None] * len(refused)


def test_prints_stay_off_stdout(scoring, function, rewards, capfd):
    assert rewards(scoring({"name": function("def f(): return print('hello') or 1")}), "a") == [1]
    assert capfd.readouterr() == ("", "hello\n")


def test_built_in_rewards_load_no_torch(scoring, actions, row, replies):
    parts = dict.fromkeys(["math", "dapo", "f1", "boxed_f1", "multiple_choice", "overlong"])
    parts |= {"http": {"url": "http://unused.invalid", "sources": ["no row"]}, "torch": {"name": actions}}
    (verdict,) = scoring({"parts": parts}).submit(replies(row(), "has_torch"))()
    assert verdict.parts["torch"] == 0
