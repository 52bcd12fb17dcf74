"""Group filters: which scored groups a step trains on. Dropped groups are replaced with new prompts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relax_core.trajectory import Trajectory


@dataclass
class GroupFilter(ABC):
    def check(self, parts: Collection[str]) -> None:  # noqa: B027
        """Raise `UserError` if the options do not fit a reward with these parts."""

    @abstractmethod
    def keeps(self, group: Sequence[Trajectory]) -> bool:
        """`group` holds the replies to one prompt whose reward did not fail: one at least."""
