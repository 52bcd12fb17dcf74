"""What the user sees while a run goes on: a line for each step, which reads the same in a log file."""

import os
import signal
import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

SHOWN = {
    "reward/mean": "reward {:.3f}",
    "teacher_kl": "teacher KL {:.4f}",
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:.4g}",
    "accuracy": "accuracy {:.3f}",
    "reply/length": "reply length {:.0f}",
    "groups/kept": "groups kept {:.0f}",
}
# Shown only when they are not zero.
TROUBLE = {
    "reward/failed": "{:.0f} rewards failed",
    "rows/left_out": "{:.0f} overlong rows left out",
    "updates/skipped": "update skipped: no finite gradient",
}


class Progress:
    def __init__(self, steps: int, *, visible: bool) -> None:
        self._steps, self._visible = steps, visible
        self._recent_seconds: deque[float] = deque(maxlen=10)

    def say(self, line: str) -> None:
        if self._visible:
            try:
                print(line, flush=True)
            except BrokenPipeError:  # Ctrl-C also ends a `tee`, and the run must still get to save.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                signal.raise_signal(signal.SIGTERM)

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._recent_seconds.append(metrics["time/step"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - step)))
        tokens = metrics.get("tokens/reply", metrics.get("tokens/total", 0))
        speed = f"{tokens / metrics['time/step']:,.0f} tokens/s"
        if "images" in metrics:
            speed = f"{metrics['images'] / metrics['time/step']:,.2f} images/s"
        number = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        self.say("  ".join([number, *_fields(metrics), speed, f"{left} left"]))

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.say("  ".join([f"held out, after step {step}:", *_fields(metrics)]))


def _fields(metrics: Mapping[str, float]) -> list[str]:
    shown = [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
    return shown + [form.format(metrics[name]) for name, form in TROUBLE.items() if metrics.get(name)]
