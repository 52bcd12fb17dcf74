import time
from pathlib import Path

import httpx2
import psutil
import pytest

ROOT = Path(__file__).parents[2]
# One worker starts the servers, and runs all tests that use them.
ON_SERVERS = [pytest.mark.slow, pytest.mark.xdist_group("sglang")]
PATIENCE_SECONDS = 300


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def call(server, route, **body):
    headers = {"Authorization": f"Bearer {server.key}"}
    return httpx2.post(server.url + route, json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()


def processes_of(server):
    """The HTTP server and its workers."""
    port = server.url.rpartition(":")[2]
    (keeper,) = (child for child in psutil.Process().children() if child.cmdline()[-1:] == [port])
    return keeper.children(recursive=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_decoding(server):
    loads = httpx2.get(server.url + "/v1/loads", trust_env=False, timeout=60).json()["loads"]
    return loads[0]["num_running_reqs"] > 0


class OnQwen3:
    model_type, tolerance = "qwen3", 1e-4
