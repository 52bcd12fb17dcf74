"""One sampled reply, on its way from the engine to the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from relax_core.errors import RunError
from relax_core.interfaces.engine import Completion
from relax_core.samples import Sample, common_prefix


@dataclass
class Verdict:
    """What the rewards made of a reply. Without a `reward` it is left out, and `error` says why."""

    reward: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    kl: dict[str, float] = field(default_factory=dict)  # from its teacher, by name: the mean over its tokens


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
        if (experts := completion.experts) is not None and len(experts) != len(ids) - 1:
            raise RunError(f"The engine read {len(ids) - 1} tokens, but gave the experts of {len(experts)}.")
        trained = np.arange(len(ids)) >= len(prompt.ids)
        sample = Sample(ids, trained, {"sampler_logp": completion.logprobs}, prompt.media, experts)
        return cls(group, member, completion, sample, verdict)


def share_history(trajectories: Sequence[Trajectory]) -> None:
    """Give the context that a reply has in common with the one before it that one's experts, so that it packs once.

    An engine that reads a prompt or an earlier turn again may round it to other experts. A token that predicts a
    trained one always keeps its own.
    """
    for earlier, later in pairwise(trajectories):
        first, second = earlier.sample, later.sample
        if first.experts is None or second.experts is None:
            continue
        context = second.trained.argmax() - 1
        if first.experts[:context].tobytes() != second.experts[:context].tobytes():
            shared = common_prefix(first.inputs, second.inputs[:context])
            later.sample = replace(second, experts=np.concatenate([first.experts[:shared], second.experts[shared:]]))
