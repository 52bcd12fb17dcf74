"""What a backend trains on, and how it is cut into micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int32]


@dataclass
class Sample:
    """A token sequence. `trained` marks the tokens that have a loss; the first cannot be one.

    Each signal has one number for each trained token: its advantage, say.
    """

    ids: Ids
    trained: NDArray[np.bool_]
    signals: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def inputs(self) -> Ids:
        """The tokens that the model must read to predict every trained one."""
        return self.ids[: np.flatnonzero(self.trained).max(initial=0)]


@dataclass
class Batch:
    """The trained tokens of some samples, a row for each sample, padded to [samples, steps]."""

    mask: Tensor
    signals: dict[str, Tensor]

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device) -> "Batch":
        mask = step_mask([sample.steps for sample in samples])
        signals = {name: pad([sample.signals[name] for sample in samples], mask) for name in samples[0].signals}
        return cls(upload(mask, device), {name: upload(rows, device) for name, rows in signals.items()})


def step_mask(lengths: Sequence[int]) -> NDArray[np.bool_]:
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def pad(rows: Sequence[NDArray[np.float32]], mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    padded = np.zeros(mask.shape, np.float32)
    padded[mask] = np.concatenate(rows)
    return padded


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def micro_batches(groups: Iterable[Sequence[Sample]], budget: int, *, packed: bool) -> Iterator[list[Sample]]:
    """Fill micro-batches of at most `budget` tokens, reading `groups` no further ahead than needed.

    A group stays together unless it is over the budget by itself. A single sample is never cut.
    """
    size = _PackedSize if packed else _PaddedSize
    batch: list[Sample] = []
    used = size()
    for group in groups:
        if batch and used.plus(group).tokens > budget:
            yield batch
            batch, used = [], size()
        for sample in group:
            if batch and used.plus([sample]).tokens > budget:
                yield batch
                batch, used = [], size()
            batch.append(sample)
            used = used.plus([sample])
    if batch:
        yield batch


@dataclass(frozen=True)
class _PackedSize:
    """An upper bound: it counts only what a sample shares with the one before it."""

    tokens: int = 0
    last: Ids = field(default_factory=lambda: np.empty(0, np.int32))

    def plus(self, samples: Sequence[Sample]) -> "_PackedSize":
        tokens, last = self.tokens, self.last
        for sample in samples:
            inputs = sample.inputs
            tokens, last = tokens + len(inputs) - common_prefix(last, inputs), inputs
        return _PackedSize(tokens, last)


@dataclass(frozen=True)
class _PaddedSize:
    rows: int = 0
    longest: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.longest

    def plus(self, samples: Sequence[Sample]) -> "_PaddedSize":
        return _PaddedSize(self.rows + len(samples), max([self.longest, *(len(s.inputs) for s in samples)]))
