"""Draws tokens on the device. The noise is a hash of the request's seed and the position, so it needs no state."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from relax_core.builtin.engine.sequence import Sequence
from relax_core.modeling.heads import NEVER, nucleus_floor, tempered

# The constants of SplitMix64, as signed integers.
GOLDEN, MIX_1, MIX_2 = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
NOISE_BITS = 23


class Rows(NamedTuple):
    """What a decode step needs of each sequence: its last token, where that stands, and how to sample."""

    tokens: Tensor
    positions: Tensor
    seeds: Tensor
    shifts: Tensor  # what M-RoPE adds to the position
    temperatures: Tensor
    top_ps: Tensor

    @classmethod
    def of(cls, sequences: list[Sequence], device: torch.device) -> "Rows":
        integers = torch.tensor([(int(s.ids[s.length - 1]), s.length - 1, s.request.seed, s.shift) for s in sequences])
        floats = torch.tensor([(s.request.temperature, s.request.top_p) for s in sequences], dtype=torch.float32)
        return cls(*integers.T.contiguous().to(device), *floats.T.contiguous().to(device))


def needs_nucleus(sequences: list[Sequence]) -> bool:
    return any(sequence.request.top_p < 1 for sequence in sequences)


class Sampler:
    """Gumbel-max in two rounds, first a block of the vocabulary and then a token in it.

    That is exact, and takes noise for twice the square root of the vocabulary instead of all of it.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._block = 2 ** math.ceil(math.log2(vocab_size) / 2)
        self._blocks = -(-vocab_size // self._block)
        self._salts = _mix(torch.from_numpy(np.arange(1, self._blocks + self._block + 1) * GOLDEN)).to(device)
        self.draw: Callable[..., tuple[Tensor, Tensor]] = self._draw

    def __call__(self, logits: Tensor, rows: Rows, *, nucleus: bool) -> tuple[Tensor, Tensor]:
        """The next token of each row, and its log-prob."""
        if nucleus:
            policy = self._policy(logits, rows.temperatures)
            top_ps = rows.top_ps[:, None]
            logits = logits.masked_fill((policy < nucleus_floor(policy, top_ps)) & (top_ps < 1), NEVER)
        return self.draw(logits, rows.positions, rows.seeds, rows.temperatures)

    def _policy(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        return tempered(logits, self._vocab_size, temperatures.where(temperatures > 0, 1.0)[:, None])

    def _draw(self, logits: Tensor, positions: Tensor, seeds: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        policy = self._policy(logits[:, : self._vocab_size], temperatures)
        blocks = F.pad(policy, (0, self._blocks * self._block - self._vocab_size), value=NEVER)
        blocks = blocks.view(-1, self._blocks, self._block)
        peaks = blocks.amax(-1)
        masses = peaks + (blocks - peaks[..., None]).exp().sum(-1).log()

        bits = _mix(_mix(_mix(seeds) + positions)[:, None] + self._salts) & (2**NOISE_BITS - 1)
        is_random = (temperatures > 0)[:, None]
        gumbel = (-(-((bits + 0.5) / 2**NOISE_BITS).log()).log()).where(is_random, 0.0)

        block = (masses.where(is_random, peaks) + gumbel[:, : self._blocks]).argmax(-1)
        inside = blocks.gather(1, block[:, None, None].expand(-1, 1, self._block))[:, 0]
        offset = (inside + gumbel[:, self._blocks :]).argmax(-1)
        return block * self._block + offset, inside.gather(1, offset[:, None])[:, 0] - masses.logsumexp(-1)


def _mix(x: Tensor) -> Tensor:
    # The masks turn torch's signed shifts into unsigned ones.
    x = (x ^ ((x >> 30) & (2**34 - 1))) * MIX_1
    x = (x ^ ((x >> 27) & (2**37 - 1))) * MIX_2
    return x ^ ((x >> 31) & (2**33 - 1))
