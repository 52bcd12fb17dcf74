"""One sampled reply or episode, on its way from the engine to the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relax_core.errors import RunError
from relax_core.interfaces.agent import Episode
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
    notes: dict[str, Any] = field(default_factory=dict)  # an episode's

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name == "reward"}


@dataclass
class Trajectory:
    group: int  # which visit to a row this was, counted over the run
    member: int
    completion: Completion
    sample: Sample
    verdict: Verdict
    branches: Sequence[Sample] = ()  # the further samples of an episode whose history was rewritten

    @property
    def samples(self) -> list[Sample]:
        """Their trained tokens, one sample after another, are those of `completion`."""
        return [self.sample, *self.branches]

    @classmethod
    def of_episode(cls, group: int, member: int, episode: Episode) -> "Trajectory":
        steps = len(episode.completion.ids)
        first, *rest = [
            replace(sample, signals=sample.signals | {"episode_steps": np.full(sample.steps, steps, np.float32)})
            for sample in episode.samples or [Sample(np.zeros(0, np.int32), np.zeros(0, bool))]
        ]
        return cls(group, member, episode.completion, first, Verdict(error=episode.error), rest)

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
    earlier = None
    for trajectory in trajectories:
        samples = [earlier := _with_history_of(earlier, sample) for sample in trajectory.samples]
        trajectory.sample, *trajectory.branches = samples


def _with_history_of(first: Sample | None, second: Sample) -> Sample:
    if first is None or first.experts is None or second.experts is None:
        return second
    context = second.trained.argmax() - 1
    if first.experts[:context].tobytes() == second.experts[:context].tobytes():
        return second
    shared = common_prefix(first.inputs, second.inputs[:context])
    return replace(second, experts=np.concatenate([first.experts[:shared], second.experts[shared:]]))
