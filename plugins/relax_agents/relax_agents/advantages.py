"""An estimator that asks a user's function for one advantage for each conversation, or for each of its turns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from relax_agents.values import is_number
from relax_core import RunError, UserError, option
from relax_core.errors import describe
from relax_core.importing import import_function
from relax_core.interfaces.estimator import AdvantageEstimator, Estimate, Outcomes


@dataclass
class Custom(AdvantageEstimator):
    per_group = True
    needs_agent = True

    function: str = option("???", "file.py:function, from a group's [{name: metadata}] to [{name: advantage}].")

    def __post_init__(self) -> None:
        try:
            self._function = import_function(self.function)
        except UserError as error:
            raise UserError(f"estimator.function: {error}") from error

    def estimate(self, outcomes: Outcomes) -> Estimate:
        table = torch.zeros(outcomes.mask.shape, dtype=torch.float64)
        dropped = []
        for group in outcomes.groups.unique().tolist():
            rows = (outcomes.groups == group).nonzero().flatten().tolist()
            answer = self._call([_described(outcomes.notes[row], float(outcomes.rewards[row])) for row in rows])
            if answer is None:
                dropped.append(group)
                continue
            if not isinstance(answer, list | tuple) or len(answer) != len(rows):
                raise self._error(f"a list of {len(rows)}, one for each episode", answer)
            for row, given in zip(rows, answer, strict=True):
                notes = outcomes.notes[row]
                steps = np.repeat(self._turns(notes, given), notes["turn_tokens"])
                table[row, : len(steps)] = torch.from_numpy(steps)
        return Estimate(table, dropped=dropped)

    def _call(self, episodes: list[dict[str | None, Any]]) -> Any:
        try:
            return self._function(episodes)
        except Exception as error:
            raise RunError(f"estimator.function failed. {describe(error)}") from error

    def _turns(self, notes: dict[str, Any], given: Any) -> list[float]:
        """A turn that conversations share gets the mean of theirs."""
        paths = {conversation["name"]: conversation["turns"] for conversation in notes["conversations"]}
        if not isinstance(given, Mapping) or given.keys() != paths.keys():
            raise self._error(f"a mapping with the keys {list(paths)}", given)
        shares: defaultdict[int, list[float]] = defaultdict(list)
        for name, turns in paths.items():
            value = given[name].tolist() if hasattr(given[name], "tolist") else given[name]
            values = value if isinstance(value, Sequence) else [value] * len(turns)
            if len(values) != len(turns) or not all(map(is_number, values)):
                raise self._error(f"a finite number for {name!r}, or one for each of its {len(turns)} turns", value)
            for turn, advantage in zip(turns, values, strict=True):
                shares[turn].append(advantage)
        return [fmean(shares[turn]) for turn in range(len(shares))]

    def _error(self, wanted: str, given: Any) -> RunError:
        return RunError(f"estimator.function must give {wanted}, not {given!r:.80}.")


def _described(notes: dict[str, Any], reward: float) -> dict[str | None, Any]:
    """With several conversations, one that has a reward of its own is described by that."""
    conversations = notes["conversations"]
    own = len(conversations) > 1
    return {
        each["name"]: {"reward": each["reward"] if own and each["reward"] is not None else reward}
        | {"turns": len(each["turns"])}
        | each["metadata"]
        for each in conversations
    }
