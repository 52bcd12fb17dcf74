from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relax_core import UserError, option
from relax_core.errors import suggest
from relax_core.interfaces.filter import GroupFilter
from relax_core.trajectory import Trajectory


@dataclass
class Dynamic(GroupFilter):
    part: str | None = option(
        None, "Look at this reward part alone where it applies, so that a length penalty keeps no group."
    )

    def check(self, parts: Collection[str]) -> None:
        if self.part and self.part not in parts:
            raise UserError(f"filter.part: the reward has no part {self.part!r}. {suggest(self.part, parts)}")

    def keeps(self, group: Sequence[Trajectory]) -> bool:
        verdicts = [trajectory.verdict for trajectory in group]
        of_part = {verdict.parts[self.part] for verdict in verdicts if self.part in verdict.parts}
        return len(of_part or {verdict.reward for verdict in verdicts}) > 1
