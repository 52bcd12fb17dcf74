"""What a backend trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_core.media import Attached, keyed

Ids = NDArray[np.int32]


@dataclass
class Sample:
    """A token sequence. `trained` marks the tokens that have a loss; the first cannot be one.

    Each signal has a number, or a vector, for each trained token: its advantage, say.
    `experts`, as [tokens - 1, MoE layers, top_k], are those that the policy must send each token to.
    """

    ids: Ids
    trained: NDArray[np.bool_]
    signals: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    media: Attached = ()
    experts: NDArray[np.integer] | None = None

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def inputs(self) -> Ids:
        """The tokens that the model must read to predict every trained one. The slots of media are negative."""
        return keyed(self.ids[: np.flatnonzero(self.trained).max(initial=0)], self.media)

    @property
    def keys(self) -> np.ndarray:
        """`inputs`, with a hash of each token's experts above the low 32 bits: samples share what is equal here."""
        return self.inputs if self.experts is None else self._routed_keys

    @cached_property
    def _routed_keys(self) -> NDArray[np.uint64]:
        assert self.experts is not None
        inputs, rows = self.inputs, np.ascontiguousarray(self.experts).reshape(len(self.experts), -1).view(np.uint8)
        words = rows[: len(inputs)].view(f"u{math.gcd(rows.shape[1], 4)}")
        hashes = words.astype(np.uint64) @ _factors(words.shape[1])
        return hashes & np.uint64(0xFFFFFFFF00000000) | inputs.view(np.uint32)


@cache
def _factors(count: int) -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(count)


@dataclass
class Batch:
    """The trained tokens of some samples, a row for each sample, padded to [samples, steps]."""

    mask: Tensor
    signals: dict[str, Tensor]
    samples: Sequence[Sample] = ()

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device) -> "Batch":
        mask = step_mask([sample.steps for sample in samples])
        signals = {name: pad([sample.signals[name] for sample in samples], mask) for name in samples[0].signals}
        return cls(upload(mask, device), {name: upload(rows, device) for name, rows in signals.items()}, samples)


def step_mask(lengths: Sequence[int]) -> NDArray[np.bool_]:
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def pad(rows: Sequence[NDArray[np.float32]], mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    padded = np.zeros((*mask.shape, *rows[0].shape[1:]), np.float32)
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
