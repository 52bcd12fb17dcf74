"""Each version as a checkpoint folder of its own."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from relax_core.builtin.sglang.delivery import Checkpoint, Parcel, Weights
from relax_core.builtin.sglang.layout import Layout
from relax_core.errors import RunError


class Folders(Checkpoint):
    def __init__(self, layout: Layout, parent: str | None) -> None:
        self._layout, self._root = layout, Path(parent or tempfile.gettempdir()).absolute()
        self._current = ExitStack()

    def pack(self, weights: Weights) -> Iterator[Parcel]:
        copies = {name: weight.detach().to("cpu", copy=True) for name, weight in self._layout.checked(weights)}
        try:
            with ExitStack() as stack:
                folder = self._new_folder(stack)
                self._layout.model.save(copies, Path(folder))
                self.close()
                self.path, self._current = folder, stack.pop_all()
        except OSError as error:
            raise RunError(f"weight_sync.dir: cannot write the weights to {self._root}: {error.strerror}.") from error
        del copies
        yield from self.again()

    def close(self) -> None:
        self._current.close()

    def _new_folder(self, stack: ExitStack) -> str:
        # A lock may not reach other machines, so each clears only its own leftovers.
        prefix = f"relax-weights@{socket.gethostname()}@"
        self._root.mkdir(parents=True, exist_ok=True)
        for old in self._root.glob(f"{prefix}*"):
            _remove_if_abandoned(old)
        folder = tempfile.mkdtemp(prefix=prefix, dir=self._root)
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(OSError):  # Where folders cannot be locked, none is taken for abandoned either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        return folder


def _remove_if_abandoned(folder: Path) -> None:
    """A run that was killed leaves a whole model behind. An empty folder may be new, and not locked yet."""
    with suppress(OSError):
        lock = os.open(folder, os.O_RDONLY)
        try:
            if os.listdir(lock):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(lock)
