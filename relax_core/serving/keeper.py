"""Runs a command as `keeper.py OWNER_PID FOLDER COMMAND...`, and kills all that it started once it or its owner ends.

It leads a process group of its own. It needs no signal from the owner, so it also works after SIGKILL.
It removes the folder too, which may hold a key.
"""

import os
import shutil
import signal
import subprocess
import sys
import time

if __name__ == "__main__":
    try:
        child = subprocess.Popen(sys.argv[3:])
        while child.poll() is None and os.getppid() == int(sys.argv[1]):
            time.sleep(0.2)
        print(f"{sys.argv[3]} ended with status {child.returncode}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
