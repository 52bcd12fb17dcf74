"""How the engine sglang starts, and what it refuses before any weights load. These tests need no SGLang."""

import subprocess
import sys
import time

import psutil
import pytest

from relax_core.cli import main

ATTACHED = ["engine.command=null", "engine.urls=[http://127.0.0.1:1]"]


@pytest.fixture
def sglang_settings(run_settings, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "key")
    return [*run_settings, "engine.name=sglang", f"engine.command={sys.executable}"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.prefill_servers=1"], "less than engine.servers"),
        (["engine.servers=2", "engine.max_servers=1"], "less than engine.servers"),
        (["engine.control=8000"], "like 127.0.0.1:8000"),
        (["weight_sync.name=adapter"], "needs model.lora.rank"),
        ([*ATTACHED, "engine.urls=[http://node.invalid:1]", "weight_sync.name=shared"], "on the ranks' machines"),
        (["run.deterministic=true"], "run.deterministic"),
        (["engine.command=no-such-program"], "not a program"),
        (["engine.args=--admin-api-key secret"], "would be saved"),
        (["engine.servers=2", "engine.gpus=[0,1,2]"], "divide evenly"),
        (["engine.urls=[http://127.0.0.1:1]"], "starts no server"),
        ([*ATTACHED, "engine.urls=[[a]]"], "list of plain values"),
        ([*ATTACHED, "engine.urls=[127.0.0.1]"], "http://host:port"),
        ([*ATTACHED, "engine.urls=['http://me:secret@127.0.0.1:1']"], "holds a login"),
        ([*ATTACHED, "engine.urls=[http://127.0.0.1:1,http://127.0.0.1:1/]"], "twice"),
        ([*ATTACHED, "engine.urls=[http://node.invalid:1]"], "weight_sync.dir is required"),
        ([*ATTACHED, "engine.urls=[http://node.invalid:1]", "weight_sync.name=broadcast"], "only servers on loopback"),
    ],
)
def test_check_refuses(sglang_settings, capsys, settings, message):
    assert main(["check", *sglang_settings, *settings]) == 2
    error = capsys.readouterr().err
    assert message in error and "secret" not in error


def test_attaching_needs_the_key(sglang_settings, capsys, monkeypatch):
    assert main(["check", *sglang_settings, *ATTACHED]) == 0
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    assert main(["check", *sglang_settings, *ATTACHED]) == 2
    assert "SGLANG_ADMIN_API_KEY" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["files", "broadcast", "shared", "delta", "adapter"])
def test_a_strategy_for_servers_needs_them(run_settings, capsys, name):
    assert main(["check", *run_settings, f"weight_sync.name={name}"]) == 2
    assert "needs engine.name=sglang" in capsys.readouterr().err


def test_a_server_that_cannot_start_ends_the_run_with_its_log(sglang_settings, capsys):
    assert main(["train", *sglang_settings, "engine.args=-m no_such_module", "engine.servers=2"]) == 2
    assert "No module named no_such_module" in capsys.readouterr().err


def test_each_server_gets_its_share_of_the_visible_gpus(sglang_settings, capsys, monkeypatch, tmp_path):
    (script := tmp_path / "show.py").write_text(
        "import os, sys\nprint(os.environ['CUDA_VISIBLE_DEVICES'], sys.argv[sys.argv.index('--tp-size') + 1])"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    settings = [f"engine.args={script}", "engine.servers=2", "engine.gpus=[1,2,3,4]"]
    assert main(["train", *sglang_settings, *settings]) == 2
    error = capsys.readouterr().err
    assert "5,6 2" in error or "7,8 2" in error


@pytest.mark.slow
def test_no_server_process_outlives_a_killed_run(sglang_settings, tmp_path):
    pids = tmp_path / "pids"
    (script := tmp_path / "server.sh").write_text(
        f"trap '' TERM HUP\nsleep 600 &\necho $$ $! >{pids}.new && mv {pids}.new {pids}\nwait\n"
    )
    run = subprocess.Popen(
        [sys.executable, "-m", "relax_core", "train", *sglang_settings, f"engine.command=sh {script}"]
    )
    try:
        while not pids.exists():
            assert run.poll() is None
            time.sleep(0.1)
        processes = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
    finally:
        run.kill()
        run.wait()
    for _ in range(60):
        alive = psutil.wait_procs(processes, timeout=1)[1]
        if not (processes := [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]):
            break
    assert not processes
