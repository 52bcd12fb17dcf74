"""SIGTERM and Ctrl-C ask a run to save and stop after its step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from relax_core.ranks import Ranks

SIGNALS = (signal.SIGINT, signal.SIGTERM)
PATIENCE_SECONDS = 2
NOTICE = b"Stopping after this step, to save it. Ctrl-C ends the run at once.\n"


class StopRequest:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Every rank asks at once."""
        return max(self._ranks.gather([self._signal]))

    def _receive(self, number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        first, self._signal = not self._signal, self._signal or number
        if first and self._ranks.is_first:
            with suppress(OSError):
                os.write(2, NOTICE)  # The interrupted code may be inside print.


@contextmanager
def when_slow_to_stop(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` on another thread if the block goes on for long after SIGTERM, since SIGKILL tends to follow.

    A handler would not do: it waits for the main thread, which may be in a collective with a rank that is gone.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), left = os.pipe(), threading.Event()

    def watch() -> None:
        with open(reader, "rb", buffering=0) as signals:
            while received := signals.read(1):
                if received[0] == signal.SIGTERM and not left.wait(PATIENCE_SECONDS):
                    action()

    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer)
    threading.Thread(target=watch, name="rescue", daemon=True).start()
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(before)
        os.close(writer)
