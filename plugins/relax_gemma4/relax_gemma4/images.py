"""In the sliding layers, an image's tokens see all of that image, also the part that follows them."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from relax_core.interfaces.bridge import Attention
from relax_core.media import MediaInputs
from relax_core.modeling.compiling import varies
from relax_core.modeling.scorer import take
from relax_core.samples import step_mask, upload


class ImageAttention:
    """Runs the forest's causal attention, and then replaces the images' rows, for all images in one batch."""

    def __init__(self, causal: Attention, media: MediaInputs, window: int) -> None:
        rows, positions = media.rows.cpu().numpy(), media.positions.cpu().numpy()
        # An image's slots lie side by side, since only equal images share a prefix.
        starts = np.flatnonzero((np.diff(rows) != 1) | (np.diff(positions[rows]) != 1)) + 1
        images = np.split(rows, starts)
        queries, is_query = _padded(images)
        keys, is_key = _padded([np.append(_ancestors(positions, image[0], window - 1), image) for image in images])
        visible = is_key[:, None] & (positions[queries][..., None] - positions[keys][:, None] < window)
        arrays = (queries, keys, visible[:, None], rows, np.flatnonzero(is_query))
        self._causal, self._plan = causal, [upload(array, media.rows.device) for array in arrays]
        for tensor in self._plan:
            for dim in range(tensor.dim()):
                varies(tensor, dim)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        attended = self._causal(layer, q, k, v, scale, window, softcap)
        if not window:
            return attended
        queries, keys, visible, rows, kept = self._plan
        k, v = (take(x, keys).repeat_interleave(q.shape[1] // x.shape[1], 2).transpose(1, 2) for x in (k, v))
        images = F.scaled_dot_product_attention(take(q, queries).transpose(1, 2), k, v, visible, scale=scale)
        return attended.index_copy(0, rows, images.transpose(1, 2).flatten(0, 1).index_select(0, kept))


def _ancestors(positions: NDArray[np.int64], token: int, count: int) -> NDArray[np.int64]:
    """The nearest `count` of them. In a forest, each lies higher than everything between it and the token."""
    highest = np.minimum.accumulate(positions[token::-1])
    return (token - 1 - np.flatnonzero(np.diff(highest))[:count])[::-1]


def _padded(lists: list[NDArray[np.int64]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """As the rows of one array, and which of its entries are no repeats."""
    present = step_mask([len(indices) for indices in lists])
    return np.stack([np.resize(indices, present.shape[1]) for indices in lists]), present
