"""Attention for rows that hold several sequences end to end, so that guidance needs neither padding nor a mask."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, rotation: Tensor) -> Tensor:
    """Within one sequence: from [rows, tokens, heads, size] to [rows, tokens, heads * size].

    `rotation` has each token's cosines and sines, as [tokens, size / 2, 2]. Keys may have fewer heads.
    """
    q, k, v = (x.transpose(1, 2) for x in (_rotated(q, rotation), _rotated(k, rotation), v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2).flatten(2)


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    # In real numbers, since the compiler fuses no complex ones.
    cos, sin = rotation[:, None].unbind(-1)
    real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).to(x.dtype)
