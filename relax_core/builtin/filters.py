from collections.abc import Sequence
from dataclasses import dataclass

from relax_core import option
from relax_core.interfaces.filter import GroupFilter
from relax_core.trajectory import Trajectory


@dataclass
class Dynamic(GroupFilter):
    part: str | None = option(None, "Look at this reward part alone, so that a length penalty keeps no group.")

    def keeps(self, group: Sequence[Trajectory]) -> bool:
        verdicts = [trajectory.verdict for trajectory in group]
        return len({verdict.parts.get(self.part) if self.part else verdict.reward for verdict in verdicts}) > 1
