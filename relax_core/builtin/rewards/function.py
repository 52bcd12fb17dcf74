"""A user's function as a reward."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from relax_core import UserError, option
from relax_core.builtin.rewards.conventions import IMAGES, Call, recognise
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.importing import import_function
from relax_core.interfaces.reward import Reply, Reward, Score

BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass
class Function(Reward):
    reads = ("text", "images")

    path: str = option("???", "file.py:function or package.module:function")
    kwargs: dict[str, Any] = option({}, "Constant arguments for every call.")

    @property
    def batched(self) -> bool:
        return self._convention.batched or self._is_async

    def load(self) -> None:
        function = self._function = import_function(self.path)
        forms = (function, inspect.unwrap(function), type(function).__call__)
        self._is_async = any(map(inspect.iscoroutinefunction, forms))
        parameters = inspect.signature(function).parameters.values()
        self._names = [p.name for p in parameters if p.kind in BY_NAME]
        self._required = [p.name for p in parameters if p.kind in BY_NAME and p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._convention = IMAGES if self.task_makes == "images" else recognise(self._names)
        self._columns = [name for name in self._required if name not in {*self._convention.arguments, *self.kwargs}]

        if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
            raise UserError(f"{self.path} is called by keyword, so {positional[0]!r} cannot be positional-only.")
        if self._columns and not self._convention.batched:
            raise UserError(
                f"{self.path} has a parameter {self._columns[0]!r} that cannot be filled. "
                f"{suggest(self._columns[0], self._convention.arguments)} Constants go under `kwargs`."
            )
        for name in self.kwargs:
            if name in self._convention.arguments:
                raise UserError(f"kwargs.{name} would hide the {name} that {self.path} gets for each reply.")
            if name not in self._names and not self._takes_any:
                raise UserError(f"{self.path} has no parameter for kwargs.{name}. {suggest(name, self._names)}")

    def check(self, row: Row) -> None:
        if self._convention.label in self._required:
            row.require_label()
        for name in self._columns:
            if name not in row.columns:
                raise UserError(
                    f"{row.place} has no column {name!r}, which {self.path} needs. "
                    f"Its columns: {', '.join(row.columns)}."
                )

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        if self._convention.batched:
            call = Call(replies, self.limits)
            return call.scores(*self._results([call]))
        return self._results([Call([reply], self.limits) for reply in replies])

    def _results(self, calls: list[Call]) -> list[Any]:
        results = [self._function(**self._arguments(call)) for call in calls]
        if not all(map(inspect.isawaitable, results)):
            return results
        from relax_core.builtin.rewards.awaiting import await_all  # asyncio would slow every worker's start.

        return await_all(results, self.limits)

    def _arguments(self, call: Call) -> dict[str, Any]:
        offered = self._convention.fill(call) | self.kwargs
        return offered if self._takes_any else {name: offered[name] for name in self._names if name in offered}
