"""Runs a command as `keeper.py OWNER_PID COMMAND...`, and kills all that it started once it or its owner ends.

It leads a process group of its own. It needs no signal from the owner, so it also works after SIGKILL.
"""

import os
import signal
import subprocess
import sys
import time

if __name__ == "__main__":
    try:
        child = subprocess.Popen(sys.argv[2:])
        while child.poll() is None and os.getppid() == int(sys.argv[1]):
            time.sleep(0.2)
        print(f"{sys.argv[2]} ended with status {child.returncode}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
