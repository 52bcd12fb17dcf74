"""What a rank is told of the cluster, through its environment."""

import json
import os
from dataclasses import asdict, dataclass

from relax_core.placement import Seat

VARIABLE = "RELAX_RAY_BRIEFING"


@dataclass(frozen=True)
class Briefing:
    address: str  # of the rank's own node
    trainers: list[Seat]  # in the order of the ranks

    @classmethod
    def from_environment(cls) -> "Briefing | None":
        if VARIABLE not in os.environ:
            return None
        told = json.loads(os.environ[VARIABLE])
        return cls(told["address"], [Seat(seat["node"], tuple(seat["gpus"])) for seat in told["trainers"]])

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}
