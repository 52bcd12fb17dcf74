"""Scores the tasks of the reasoning-gym package with their own scorers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from relax_core import UserError
from relax_core.builtin.rewards.answers import last_tagged
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.interfaces.reward import Reply, Reward, Score

TASK_KEY = "source_dataset"  # reasoning-gym puts it in the metadata of every entry
# These scorers compare a grid with tuples, which a data file turns into lists: no answer would be right.
GRID_FIELDS = {"arc_agi": "output", "rearc": "output"}


class ReasoningGym(Reward):
    def load(self) -> None:
        try:
            from reasoning_gym import factory
        except ImportError as error:
            raise UserError(
                f"it needs the package reasoning-gym ({error}). Run: pip install 'relax-core[reasoning-gym]'"
            ) from error
        self._tasks = list(factory.DATASETS)
        self._scorer_of = cache(factory.get_score_answer_fn)

    def check(self, row: Row) -> None:
        task = row.metadata.get(TASK_KEY)
        if task is None:
            raise UserError(f"{row.place} has no metadata.{TASK_KEY}, which names its reasoning-gym task.")
        if task not in self._tasks:
            raise UserError(f"{row.place}: reasoning-gym has no task {task!r}. {suggest(str(task), self._tasks)}")
        # A null is allowed: tasks with many solutions are scored from the metadata alone.
        if not row.columns.keys() & {"label", "answer"}:
            row.require_label()

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [self._score(reply.text, reply.row) for reply in replies]

    def _score(self, text: str, row: Row) -> float:
        answer = last_tagged(text)
        return self._scorer_of(row.metadata[TASK_KEY])(text.strip() if answer is None else answer, _entry(row))


def _entry(row: Row) -> dict[str, Any]:
    question = row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]
    answer = row.columns.get("answer") if row.label is None else row.label
    metadata = dict(row.metadata)
    if grid := GRID_FIELDS.get(metadata[TASK_KEY]):
        metadata[grid] = tuple(map(tuple, metadata[grid]))
    return {"question": question, "answer": None if answer is None else str(answer), "metadata": metadata}
