"""A rank must not outlive its launcher, which puts it in a session of its own."""

import ctypes
import os
import signal
import sys

LAUNCHER_PID = "RELAX_LAUNCHER_PID"
PR_SET_PDEATHSIG = 1


def end_with_launcher() -> None:
    """The kernel does it, so it also works on a rank that hangs."""
    if sys.platform == "linux" and (LAUNCHER_PID in os.environ or "TORCHELASTIC_RUN_ID" in os.environ):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.environ.get(LAUNCHER_PID, str(os.getppid())) != str(os.getppid()):
            sys.exit(1)
