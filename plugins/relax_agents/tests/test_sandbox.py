import json
import socket
import time

import psutil
import pytest
from relax_agents.sandbox import MAX_OUTPUT_BYTES, Sandbox, require_sandbox

from relax_core import UserError
from relax_core.data.rows import Row


@pytest.fixture
def sandbox():
    try:
        require_sandbox()
    except UserError as error:
        pytest.skip(str(error))
    with Sandbox({"deep/a.txt": "given"}) as sandbox:
        yield sandbox


def test_commands_share_a_folder_and_can_run_python(sandbox):
    assert sandbox.run("python3 -c 'print(6 * 7)' > b.txt") == (0, "")
    assert str(sandbox.run("cat deep/a.txt b.txt; exit 3")) == "given42\n\n[exit status 3]"


def test_a_command_has_none_of_the_hosts_files_or_variables(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "swordfish")
    (own := tmp_path / "own.txt").write_text("swordfish")
    result = sandbox.run(f"env; cat {own}; ln -s {own} link")
    assert "swordfish" not in result.output and "No such file" in result.output
    sandbox.write("link", "changed")
    assert (own.read_text(), sandbox.run("cat link").output) == ("swordfish", "changed")


def test_a_command_has_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "refused" in sandbox.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").output
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_time_and_output_are_limited_and_no_process_stays(sandbox):
    assert sandbox.run("setsid sleep 61.25 & echo begun; sleep 61.25", 0.5) == (None, "begun\n")
    assert len(sandbox.run("yes | head -c 1000000").output) < MAX_OUTPUT_BYTES + 20
    time.sleep(0.1)
    assert not [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "61.25"]]


def test_processes_and_the_folder_are_limited(sandbox, monkeypatch):
    assert sandbox.run("ulimit -Hu").output == "1024\n"
    assert sandbox.run("exec >&- 2>&-; sleep 20", 0.1).status is None
    monkeypatch.setattr("relax_agents.sandbox.MAX_FOLDER_BYTES", 1 << 20)
    monkeypatch.setattr("relax_agents.sandbox.MEASURE_SECONDS", 0.05)
    began = time.monotonic()
    full = sandbox.run("for name in a b; do head -c 600000 /dev/urandom > $name; done; sleep 20")
    assert time.monotonic() - began < 20
    assert full == sandbox.run("rm a b") == (1, "[the folder holds more than 1 MiB]")


def test_without_bubblewrap_nothing_runs(stage, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"agent\.environments\.sandbox: .* only under bubblewrap"):
        stage([], "agent.environments.sandbox={}")
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1\n")
    broken.chmod(0o755)
    with pytest.raises(UserError, match="cannot start here: no namespaces"):
        Sandbox()


def test_the_rows_test_gives_the_reward(stage, sandbox):
    call = json.dumps({"name": "bash", "arguments": {"command": "sed -i s/1/2/ a.py"}})
    tasks = [{"files": {"a.py": "x = 1"}, "test": f"python3 -c 'import a; assert a.x == {x}'"} for x in (2, 1)]
    rows = [Row("Fix.", metadata=task) for task in tasks]
    episodes = stage([f"<tool_call>{call}</tool_call>", "Done."], "agent.environments.sandbox={}", rows=rows).play()
    assert [episode.reward for episode in episodes] == [1, 0]
    for task, message in [({}, "needs a `test`"), ({"files": {"../a": ""}}, "not inside")]:
        with pytest.raises(UserError, match=f"row 1: .*{message}"):
            stage([], "agent.environments.sandbox={}", rows=[Row("Fix.", metadata=task, place="row 1")])
