"""A real SeaweedFS server on loopback, and an environment in which botocore knows of no other."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
PORTS = [f"{part}.port{suffix}" for part in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
START_SECONDS = 90


class Server:
    def __init__(self, weed, folder):
        self.key, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            ports = {name: held.getsockname()[1] for name, held in zip(PORTS, sockets, strict=True)}
        self.port, self.log = ports["s3.port"], folder / "log"
        flags = ports | {
            "dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false",
            "master.peers": "none", "master.volumeSizeLimitMB": 64, "volume.max": 1000, "volume.minFreeSpace": 0,
            "s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0,
            "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock",
        }  # fmt: skip
        command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
        # With none of the caller's environment, it finds no other credentials, proxy or config.
        # A bucket's second volume would wait fifteen seconds for other servers to join.
        environment = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def stop(self):
        if self.process.poll() is None:
            sockets = [connection.laddr for connection in self.process.net_connections("unix")]
            self.process.kill()
            self.process.wait()
            for path in filter(os.path.isabs, sockets):  # It has no flag that keeps these out of /tmp.
                Path(path).unlink(missing_ok=True)

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        pytest.fail(f"SeaweedFS did not start:\n{self.log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    pytest.importorskip("s3fs", reason="needs s3fs: pip install -e '.[s3]'")
    if not (weed := shutil.which("weed", path=f"{TOOLS}{os.pathsep}{os.environ.get('PATH', '')}")):
        pytest.skip("needs SeaweedFS, which `scripts/install-tools` gets from conda-forge")
    running = Server(weed, tmp_path_factory.mktemp("seaweedfs"))
    try:
        running.wait()
        yield running
    finally:
        running.stop()


@pytest.fixture
def files(server, tmp_path, monkeypatch):
    """The server's file system. Relax gets its address and credentials, and an empty cache."""
    from s3fs import S3FileSystem

    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": server.key,
        "AWS_SECRET_ACCESS_KEY": server.secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    system = S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    if not system.exists("relax"):
        system.mkdir("relax")
    return system


@pytest.fixture
def url(files):
    """An empty folder on the server."""
    return f"s3://relax/{secrets.token_hex(4)}"
