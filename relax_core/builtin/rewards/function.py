"""A user's function as a reward."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relax_core import UserError, option
from relax_core.data.rows import Row
from relax_core.errors import describe, suggest
from relax_core.interfaces.reward import Reply, Reward, Score

ARGUMENTS: dict[str, Callable[[Reply], Any]] = {
    "prompt": lambda reply: reply.row.prompt,
    "response": lambda reply: reply.text,
    "response_ids": lambda reply: reply.ids,
    "label": lambda reply: reply.row.label,
    "metadata": lambda reply: reply.row.metadata,
}


@dataclass
class Function(Reward):
    path: str = option("???", "file.py:function")

    def load(self) -> None:
        self._function = _import(self.path)
        self._names = list(inspect.signature(self._function).parameters)
        for name in self._names:
            if name not in ARGUMENTS:
                raise UserError(
                    f"{self.path} has a parameter {name!r} that cannot be filled. {suggest(name, ARGUMENTS)}"
                )

    def check(self, row: Row) -> None:
        if "label" in self._names:
            row.require_label()

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [self._function(**{name: ARGUMENTS[name](reply) for name in self._names}) for reply in replies]


def _import(path: str) -> Callable[..., Any]:
    file, _, name = path.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"relax_reward_{Path(file).stem}", file)
    if not Path(file).is_file() or not spec or not spec.loader:
        raise UserError(f"there is no Python file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"importing {file} failed. {describe(error)}") from error
    return getattr(module, name)
