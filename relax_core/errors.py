"""Failures that are reported as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in the config, the data or the environment. The command exits with 2."""


class DataError(UserError):
    """A broken row, which every rank meets at once and before its step changes anything. The run saves, then stops."""


class Stopped(Exception):
    """A signal ended the run, which has been saved. The command exits with 128 plus the signal's number."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class RunError(Exception):
    """A run that started well cannot go on. The command exits with 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names nearest to `name`, or with all of them."""
    names = sorted(known)
    if near := get_close_matches(name, names):
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
