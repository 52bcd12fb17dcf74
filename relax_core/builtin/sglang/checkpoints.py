"""Weights that servers load from a folder."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from relax_core.builtin.sglang.delivery import Delivery
from relax_core.builtin.sglang.server import Server
from relax_core.errors import RunError
from relax_core.interfaces.bridge import LanguageModel


class Checkpoint(Delivery):
    def __init__(self, path: str) -> None:
        self.path = path

    async def send(self, server: Server, label: str) -> None:
        await server.post("/update_weights_from_disk", model_path=self.path, weight_version=label, flush_cache=True)

    def discard(self) -> None:
        """It is somebody else's."""


class TemporaryCheckpoint(Checkpoint):
    """The bridge writes it under the base checkpoint's names, which are the ones that SGLang is known to load."""

    def __init__(self, model: LanguageModel, weights: Mapping[str, Tensor], parent: str | None) -> None:
        root = Path(parent or tempfile.gettempdir()).absolute()
        # A lock may not reach other machines, so each clears only its own leftovers.
        prefix = f"relax-weights@{socket.gethostname()}@"
        try:
            root.mkdir(parents=True, exist_ok=True)
            for folder in root.glob(f"{prefix}*"):
                _remove_if_abandoned(folder)
            super().__init__(tempfile.mkdtemp(prefix=prefix, dir=root))
            self._lock = os.open(self.path, os.O_RDONLY)
            with suppress(OSError):  # Where folders cannot be locked, none is taken for abandoned either.
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            try:
                model.save(weights, Path(self.path))
            except BaseException:
                self.discard()
                raise
        except OSError as error:
            raise RunError(f"weight_sync.dir: cannot write the weights to {root}: {error.strerror}.") from error

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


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
