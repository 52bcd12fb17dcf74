"""Loaded into the chaos script's runs: counts the calls made within each phase, and sends SIGKILL at a chosen one.

A kill by the clock would hardly ever hit a phase that lasts a millisecond, and could not be repeated from a seed.
"""

import atexit
import json
import os
import signal
import sys
from collections import Counter
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name

PHASES = {
    "sampling": "relax_core.builtin.engine.scheduler:PagedScheduler.advance",
    "backward": "relax_fsdp.backend:FsdpBackend._backward",
    "updating": "relax_fsdp.backend:FsdpBackend.apply_gradient",
    "logging": "relax_core.run_logs:RunLogs.write",
    "saving": "relax_core.checkpoints.saver:Saver._write",
    "rotating": "relax_core.checkpoints.store:CheckpointStore.rotate",
    "exporting": "relax_core.run_folder:RunFolder.write_model",
}


def watch(phase, on_call):
    owner, _, name = PHASES[phase].rpartition(".")
    method = getattr(resolve_name(owner), name)

    @wraps(method)
    def watched(*args, **kwargs):
        sys.setprofile(lambda *_: on_call(phase))
        try:
            return method(*args, **kwargs)
        finally:
            sys.setprofile(None)

    setattr(resolve_name(owner), name, watched)


def arm(plan, rank):
    note, calls = Path(plan["note"]), Counter()

    def on_call(phase):
        calls[phase] += 1
        if calls[phase] == plan.get("call"):
            note.touch()
            os.kill(os.getppid() if plan["launcher"] else os.getpid(), signal.SIGKILL)

    if "phase" not in plan:
        for phase in PHASES:
            watch(phase, on_call)
        atexit.register(lambda: note.with_suffix(f".{rank}").write_text(json.dumps(calls)))
    elif plan["rank"] == rank and not note.exists():
        watch(plan["phase"], on_call)


is_launcher = "RANK" not in os.environ and any(word.startswith("run.ranks=") for word in sys.orig_argv)
if "CHAOS_PLAN" in os.environ and "relax_core" in sys.orig_argv and not is_launcher:
    arm(json.loads(os.environ["CHAOS_PLAN"]), int(os.environ.get("RANK", 0)))
