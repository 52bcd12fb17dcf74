"""Two real servers, which the tests share by attaching to them: each start takes many seconds."""

from contextlib import closing
from pathlib import Path
from shlex import quote

import pytest

from relax_core.testing.contracts.model import MAX_LENGTH, ModelContract
from relax_core.testing.tiny import tiny_job

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def sglang_command():
    if not (ROOT / ".sglang" / "installed.txt").exists():
        pytest.skip("SGLang for the CPU is not installed: run scripts/install-sglang")
    return quote(str(ROOT / "scripts" / "sglang-cpu"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """It has padding rows, and a generation config that must not count."""
    writer, folder = ModelContract(), tmp_path_factory.mktemp("qwen3")
    writer.model_type = "qwen3"
    writer.write_checkpoint(folder)
    return folder


@pytest.fixture(scope="module")
def launched(sglang_command, qwen3):
    job = tiny_job(qwen3)
    factory = job.build("engine", "sglang", {"command": sglang_command, "servers": 2}, key="engine")
    with closing(factory.start(job, MAX_LENGTH)) as engine:
        yield engine


@pytest.fixture
def url(launched, monkeypatch):
    server = launched.fleet.pool.servers[0]
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", server.key)
    return server.url
