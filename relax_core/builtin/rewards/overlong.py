"""DAPO's soft length penalty."""

from collections.abc import Sequence
from dataclasses import dataclass

from relax_core import option
from relax_core.interfaces.reward import Reply, Reward, Score


@dataclass
class Overlong(Reward):
    is_penalty = True

    buffer: float = option(
        0.2, "The last share of rollout.max_tokens, over which the score falls from 0 to -1.", above=0, at_most=1
    )

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [min(0.0, (1 - len(reply.ids) / reply.max_tokens) / self.buffer - 1) for reply in replies]
