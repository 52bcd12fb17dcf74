"""Two real servers, which the tests share by attaching to them: each start takes many seconds."""

from contextlib import closing
from shlex import quote

import pytest

from relax_core.testing.contracts.model import MAX_LENGTH, ModelContract
from relax_core.testing.tiny import tiny_job

from .support import ROOT, eventually

WITH_LORA = "--enable-lora --max-lora-rank 2 --lora-backend torch_native --lora-target-modules all"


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


@pytest.fixture(scope="session")
def launched(sglang_command, qwen3):
    job = tiny_job(qwen3)
    factory = job.build("engine", "sglang", {"command": sglang_command, "servers": 2, "args": WITH_LORA}, key="engine")
    with closing(factory.start(job, MAX_LENGTH)) as engine:
        yield engine


@pytest.fixture
def servers(launched, monkeypatch):
    """Their own pool stops watching them, since it would reject another run's weights and pauses."""
    eventually(lambda: launched.census() == (2, 2))
    servers = list(launched.fleet.pool.servers)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", servers[0].key)
    for server in servers:
        server.loading_weights = True
    return servers


@pytest.fixture
def url(servers):
    return servers[0].url
