"""Runs a model's commands under bubblewrap: with no network, none of the host's files and none of its variables."""

import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple, Self

from relax_core import UserError

# Programs and their libraries. Not all of /usr, under which images keep applications and their settings.
PROGRAMS = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/etc/alternatives")
MAX_OUTPUT_BYTES = 8192
# Each process's memory and each file's size, in KiB, and the number of processes and threads.
LIMITS = f"ulimit -v {4 << 20} -f {256 << 10} -c 0 -u 1024"
# No quota can be set on a folder without privileges, so it is measured.
MAX_FOLDER_BYTES = 1 << 30
MEASURE_SECONDS = 0.5


class Result(NamedTuple):
    status: int | None  # None if the time ran out
    output: str

    def __str__(self) -> str:
        endings = {0: "", None: "\n[timed out]"}
        return self.output + endings.get(self.status, f"\n[exit status {self.status}]")


class Sandbox:
    """Commands share the folder /work, until `close`. Nothing else outlives a command, and no process does."""

    def __init__(self, files: Mapping[str, str] | None = None) -> None:
        require_sandbox()
        self._folder = tempfile.TemporaryDirectory(prefix="relax-sandbox-", ignore_cleanup_errors=True)
        for name, text in (files or {}).items():
            self.write(name, text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, command: str, seconds: float = 30.0) -> Result:
        """Once the folder has grown too large, every command fails."""
        if not self._is_full():
            result = _run(require_sandbox(), self._folder.name, [command], seconds, must_stop=self._is_full)
            if not self._is_full():
                return result
        return Result(1, f"[the folder holds more than {MAX_FOLDER_BYTES >> 20} MiB]")

    def write(self, name: str, text: str) -> None:
        """From inside, since a command may have left a link under that name."""
        with tempfile.TemporaryFile() as source:
            source.write(text.encode())
            source.seek(0)
            script = 'mkdir -p -- "$(dirname -- "$0")" && rm -rf -- "$0" && cat > "$0"'
            result = _run(require_sandbox(), self._folder.name, [script, name], 30.0, source.fileno())
        if result.status != 0:
            raise OSError(f"Cannot write {name} in the sandbox: {result}")

    def close(self) -> None:
        self._folder.cleanup()

    def _is_full(self) -> bool:
        size = 0
        for parent, folders, files in os.walk(self._folder.name):
            for name in folders + files:
                with suppress(OSError):  # A running command may have removed it.
                    size += max(os.lstat(f"{parent}/{name}").st_blocks * 512, 4096)
        return size > MAX_FOLDER_BYTES


def require_sandbox() -> str:
    """The path of a bubblewrap that works. There is no way to run a model's command without one."""
    if not (program := shutil.which("bwrap")):
        raise UserError("A model's commands run only under bubblewrap, which is not installed. It needs Linux.")
    if fault := _fault_of(program):
        raise UserError(f"A model's commands run only under bubblewrap, which cannot start here: {fault}")
    return program


@cache
def _fault_of(program: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        result = _run(program, folder, ["true"], 30.0)
    return "" if result.status == 0 else str(result)


def _run(
    program: str,
    folder: str,
    script: list[str],
    seconds: float,
    stdin: int = subprocess.DEVNULL,
    must_stop: Callable[[], bool] = lambda: False,
) -> Result:
    python = [f"{sys.base_prefix}/{name}" for name in ("bin", "lib")]
    arguments = [
        program, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL",
        "--die-with-parent", "--new-session", "--hostname", "sandbox",
        *("--dev", "/dev", "--size", str(256 << 20), "--tmpfs", "/tmp", "--bind", folder, "/work", "--chdir", "/work"),
        *(word for path in (*PROGRAMS, *python) for word in ("--ro-bind-try", path, path)),
        "--remount-ro", "/dev", "--remount-ro", "/",
        "bash", "-c", f'{LIMITS}; exec bash -c "$@"', "sandbox", *script,
    ]  # fmt: skip
    variables = {"PATH": f"{python[0]}:/usr/bin:/bin", "HOME": "/work", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
    variables["LD_LIBRARY_PATH"] = python[1]
    output, status = bytearray(), None
    deadline, due = time.monotonic() + seconds, time.monotonic() + MEASURE_SECONDS
    with (
        subprocess.Popen(
            arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables
        ) as job,
        selectors.DefaultSelector() as selector,
    ):
        assert job.stdout
        selector.register(job.stdout, selectors.EVENT_READ)
        try:
            # Bubblewrap holds the pipe, so it ends only when the command does.
            while (now := time.monotonic()) < deadline:
                if now >= due:
                    if must_stop():
                        break
                    due = time.monotonic() + MEASURE_SECONDS
                if selector.select(min(due, deadline) - now):
                    if not (chunk := os.read(job.stdout.fileno(), 1 << 16)):
                        status = job.wait()
                        break
                    output += chunk[: MAX_OUTPUT_BYTES + 1 - len(output)]
        finally:
            job.kill()
    text = output[:MAX_OUTPUT_BYTES].decode(errors="replace")
    return Result(status, text + "\n[output cut]" * (len(output) > MAX_OUTPUT_BYTES))
