"""What runs in a scoring process. It imports little, so that a killed worker is soon replaced."""

import math
import os
import pickle
import signal
import subprocess
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import relax_core
from relax_core.errors import describe
from relax_core.interfaces.reward import Reply, Reward

MAX_ERROR_CHARACTERS = 500
LIBRARY_FOLDERS = (*relax_core.__path__, str(Path(os.__file__).parent), "<")


@dataclass(frozen=True)
class PartScore:
    """With neither a value nor an error, the part does not apply to the reply."""

    value: float | None = None
    details: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def main(descriptor: int) -> None:
    """Load the rewards, then score on the main thread, where a reward may use signals."""
    # The trainer holds the other end of stdin. A thread could not watch it: code stuck in C keeps the GIL.
    _watchdog = subprocess.Popen(["/bin/sh", "-c", f"trap '' TERM; read _; kill -s KILL -- -{os.getpid()}"])
    # A scheduler sends SIGTERM to every process, and the trainer then needs its step scored to the end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # The trainer's stdout may be JSON, which a reward's prints would break.
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as trainer, suppress(EOFError, ConnectionError):
        recipes = trainer.recv()
        try:
            rewards: dict[str, Reward] = {key: pickle.loads(recipe) for key, recipe in recipes.items()}
            for reward in rewards.values():
                reward.load()
        except Exception as error:
            trainer.send(_explained(error))
            return
        trainer.send(None)
        while True:
            key, replies = trainer.recv()
            trainer.send(score_with(rewards[key], replies))


def score_with(reward: Reward, replies: Sequence[Reply], fatal: tuple[type[Exception], ...] = ()) -> list[PartScore]:
    """Any exception but a `fatal` one becomes the replies' error."""
    try:
        scores = list(reward.score(replies))
        if len(scores) != len(replies):
            raise ValueError(f"{len(scores)} scores came back for {len(replies)} replies")
    except fatal:
        raise
    except BaseException as error:
        return [PartScore(error=_explained(error))] * len(replies)
    return [_checked(score) for score in scores]


def _checked(score: Any) -> PartScore:
    if isinstance(score, BaseException):
        return PartScore(error=_explained(score))
    named = score if isinstance(score, Mapping) else {"score": score}
    if "score" in named and named["score"] is None:
        return PartScore()
    numbers = {str(name): number for name, value in named.items() if (number := _finite(value)) is not None}
    if "score" not in numbers:
        return PartScore(error=f'it gave {score!r:.80}, not a finite number or a dict with one under "score"')
    return PartScore(numbers.pop("score"), numbers)


def _finite(value: Any) -> float | None:
    if hasattr(value, "__float__") and not isinstance(value, str):
        with suppress(Exception):  # an array of several numbers, or an integer too large
            return float(value) if math.isfinite(value) else None
    return None


def _explained(error: BaseException) -> str:
    """The error, with the last line of the user's code that it passed through."""
    frames = [
        f" ({Path(frame.filename).name}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(LIBRARY_FOLDERS) and "site-packages" not in frame.filename
    ]
    text = describe(error)[:MAX_ERROR_CHARACTERS] + "".join(frames[-1:])
    return text.encode(errors="replace").decode()  # It is written to UTF-8 files.
