"""Where a batch's media go among its tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_core.media import Attached, Media, MediaInputs
from relax_core.samples import upload


class MediaLayout:
    """Building one needs no device. A part that several sequences hold is encoded once."""

    def __init__(self, attached: Sequence[Attached], paths: Sequence[NDArray[np.int64]], positions: np.ndarray) -> None:
        """`paths` say where each sequence lies in the flattened batch, and `positions` are those of plain text."""
        self._parts: list[Media] = []
        first_slot: dict[bytes, int] = {}
        source = np.full(positions.size, -1)
        slots, shifts = 0, None
        for parts, path in zip(attached, paths, strict=True):
            for start, media in parts:
                if not len(filled := path[start:][media.slots[media.slots < len(path) - start]]):
                    break
                if media.digest not in first_slot:
                    first_slot[media.digest], slots = slots, slots + len(media.slots)
                    self._parts.append(media)
                source[filled] = first_slot[media.digest] + np.arange(len(filled))
            if parts and (axes := parts[0][1].positions) is not None:
                shifts = np.zeros((len(axes), positions.size), np.int64) if shifts is None else shifts
                shifts[:, path] = _shifts(parts, len(axes))[:, np.minimum(np.arange(len(path)), _end(parts))]
        self._rows = np.flatnonzero(source >= 0)
        self._sources = source[self._rows]
        self._positions = positions if shifts is None else positions + shifts.reshape(-1, *positions.shape)

    @classmethod
    def of(
        cls, attached: Sequence[Attached], paths: Sequence[NDArray[np.int64]], positions: np.ndarray
    ) -> "MediaLayout | None":
        """None if the batch reads only text."""
        layout = cls(attached, paths, positions) if any(attached) else None
        return layout if layout and layout._parts else None

    def staged(self, device: torch.device) -> MediaInputs:
        features = [{name: _feature(x, device) for name, x in media.features.items()} for media in self._parts]
        arrays = (self._rows, self._sources, self._positions)
        return MediaInputs(self._parts, features, *(upload(array.astype(np.int64), device) for array in arrays))


def _end(parts: Attached) -> int:
    start, media = parts[-1]
    return start + len(media.ids)


def _shifts(parts: Attached, axes: int) -> NDArray[np.int64]:
    """Each token's M-RoPE position minus its index, up to the token after the last part."""
    shifts = np.zeros((axes, _end(parts) + 1), np.int64)
    for start, media in parts:
        assert media.positions is not None
        own = media.positions - np.arange(len(media.ids) + 1)
        shifts[:, start:] += own[:, np.minimum(np.arange(shifts.shape[1] - start), len(media.ids))]
    return shifts


def _feature(array: np.ndarray, device: torch.device) -> Tensor:
    if array.dtype == np.uint16:
        return upload(array.view(np.int16), device).view(torch.bfloat16)
    return upload(array, device)
