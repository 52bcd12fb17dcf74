"""The figures that both trainers report, computed the same way."""

import json
import resource
from collections.abc import Sequence

import torch


def report(started: float, stepped_at: Sequence[float], tokens: Sequence[int], **others: object) -> None:
    """Print one line of JSON. The first step is the warm-up, and is not counted. Tokens are trained ones."""
    seconds = stepped_at[-1] - stepped_at[0]
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {
        "tokens_per_s": round(sum(tokens[1:]) / seconds, 1),
        "s_per_step": round(seconds / (len(stepped_at) - 1), 3),
        "timed_steps": len(stepped_at) - 1,
        "s_to_first_update": round(stepped_at[0] - started, 1),
        "peak_gib": round(peak / 2**30, 2),
    }
    print(json.dumps(figures | others), flush=True)
