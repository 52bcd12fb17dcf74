"""One sampled reply, on its way from the engine to the gradient."""

from dataclasses import dataclass, field

import numpy as np

from relax_core.interfaces.engine import Completion
from relax_core.samples import Sample


@dataclass
class Verdict:
    """What the rewards made of a reply. Without a `reward` it is left out, and `error` says why."""

    reward: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Trajectory:
    group: int  # which visit to a row this was, counted over the run
    member: int
    completion: Completion
    sample: Sample
    verdict: Verdict

    @classmethod
    def of(cls, group: int, member: int, prompt: Sample, completion: Completion, verdict: Verdict) -> "Trajectory":
        ids = np.concatenate([prompt.ids, completion.ids])
        sample = Sample(
            ids, np.arange(len(ids)) >= len(prompt.ids), {"sampler_logp": completion.logprobs}, prompt.media
        )
        return cls(group, member, completion, sample, verdict)
