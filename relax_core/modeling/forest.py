"""Packs token sequences so that every shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relax_core.samples import Ids, common_prefix

# The attention kernels take a forest whose length is a multiple of this.
ROW_BLOCK = 128


@dataclass(frozen=True)
class Forest:
    """The prefix trees of some sequences, laid out depth first.

    A token's descendants follow it without a gap, so token i sees token j exactly if j <= i < ends[j].
    """

    ids: Ids
    positions: Ids
    ends: Ids
    paths: list[NDArray[np.int64]]  # for each sequence, where its tokens lie
    size: int  # tokens before the padding

    @classmethod
    def of(cls, sequences: Sequence[Ids], multiple: int = 1) -> "Forest":
        """Padding, up to a multiple of `multiple` tokens, is made of one-token trees.

        Negative ids, the keys in the slots of media, tell sequences apart and then become 0.
        """
        capacity = sum(map(len, sequences)) + multiple
        ids, positions = np.zeros(capacity, np.int32), np.zeros(capacity, np.int32)
        ends = np.arange(1, capacity + 1, dtype=np.int32)
        path, previous, size = np.empty(0, np.int64), np.empty(0, np.int32), 0
        paths = [path] * len(sequences)
        # In sorted order, a sequence shares the most with the one just before it.
        for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            start, size = size, size + len(sequence) - shared
            ids[start:size] = sequence[shared:]
            positions[start:size] = np.arange(shared, len(sequence))
            path = paths[index] = np.concatenate([path[:shared], np.arange(start, size)])
            ends[path] = size
            previous = sequence
        length = max(-(-size // multiple), 1) * multiple
        return cls(ids[:length].clip(0), positions[:length], ends[:length], paths, size)


def filler(tokens: int) -> list[Ids]:
    """Short sequences that pack to at least `tokens` tokens and suit any model: input for a warm-up."""
    rng = np.random.default_rng(0)
    return list(rng.integers(0, 16, (tokens // 28 + 1, 32), np.int32))
