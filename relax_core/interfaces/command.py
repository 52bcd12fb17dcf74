"""Commands that plugins add to `relax`."""

from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace


class Command(ABC):
    """Its module is imported for `--help` too, so heavy imports belong in `run`."""

    @abstractmethod
    def add_arguments(self, parser: ArgumentParser) -> None:
        """A positional named `settings`, with nargs="*", also gets the words that follow a flag."""

    @abstractmethod
    def run(self, arguments: Namespace) -> int | None:
        """Return the exit code; None is 0."""
