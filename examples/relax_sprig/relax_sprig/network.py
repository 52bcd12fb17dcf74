"""The architecture. It has no masks and no cache: both belong to the attention that is passed in."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from relax_core.interfaces.bridge import Attention


@dataclass(frozen=True)
class SprigConfig:
    vocab_size: int
    width: int = 64
    heads: int = 4
    layers: int = 2
    window: int = 8
    context_length: int = 1024


class Block(nn.Module):
    def __init__(self, config: SprigConfig, window: int) -> None:
        super().__init__()
        width = config.width
        self.window, self.head_size = window, width // config.heads
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, self.head_size, bias=False)
        self.value = nn.Linear(width, self.head_size, bias=False)
        self.gate = nn.Linear(width, config.heads, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, stream: Tensor, attention: Attention) -> Tensor:
        x = self.norm(stream)
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_size)) for layer in (self.query, self.key, self.value))
        heads = attention(self, q, k, v, self.head_size**-0.5, self.window) * self.gate(x).sigmoid()[..., None]
        return stream + self.mix(heads.flatten(-2)) + self.down(self.up(x).relu().square())


class Sprig(nn.Module):
    def __init__(self, config: SprigConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, config.window if i % 2 else 0) for i in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The last hidden states. Tokens are packed, so their order in `ids` says nothing of their positions."""
        stream = self.embedding(ids)
        angles = positions[:, None] * torch.logspace(0, -4, self.config.width // 2, device=ids.device)
        stream = stream + torch.cat([angles.sin(), angles.cos()], -1).to(stream.dtype)
        for block in self.blocks:
            stream = block(stream, attention)
        return self.norm(stream)
