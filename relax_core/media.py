"""Images, videos and sounds, in the form that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Picture:
    """An image for an engine that processes it by itself."""

    source: str | bytes  # a path or the file's bytes
    size: tuple[int, int]  # at which the model sees it
    placeholder: NDArray[np.int32]  # the tokens that the chat template printed for it


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or sound. Nothing in it depends on the text around it."""

    ids: NDArray[np.int32]  # the tokens that stand for it, with those that frame it
    slots: NDArray[np.int64]  # which of them a tower fills in
    features: dict[str, np.ndarray]  # the tower's inputs; uint16 holds the bits of bfloat16, which NumPy lacks
    digest: bytes  # of the features

    # For M-RoPE, [axes, len(ids) + 1]: counted from the first token, and through the one after the last.
    positions: NDArray[np.int64] | None = None
    picture: Picture | None = None


# Each part of a sequence, in order, with the index of its first token.
Attached = Sequence[tuple[int, Media]]


@dataclass(frozen=True)
class MediaInputs:
    """The distinct parts of a batch, on its device."""

    parts: list[Media]
    features: list[dict[str, Tensor]]  # for each part
    rows: Tensor  # the tokens of the flattened batch that a tower fills in, in rising order
    sources: Tensor  # what fills each, counting the parts' slots one after another
    positions: Tensor  # shaped like the ids; for M-RoPE, with the axes in front


def keyed(ids: NDArray[np.int32], attached: Attached) -> NDArray[np.int32]:
    """With negative numbers from each part's digest in its slots, so that only equal parts are a common prefix."""
    if not attached:
        return ids
    keys = ids.copy()
    for start, media in attached:
        slots = (slots := start + media.slots)[slots < len(ids)]
        keys[slots] = np.resize(np.frombuffer(media.digest, np.int32) | np.int32(-(2**31)), len(slots))
    return keys


def position_shift(attached: Attached) -> int:
    """A token after these parts has its index plus this as its position."""
    return sum(int(media.positions[0, -1]) - len(media.ids) for _, media in attached if media.positions is not None)
