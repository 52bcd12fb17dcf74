"""Multi-token prediction over a forest.

Depth d at position t reads token t + d and predicts the one after it. Here its state is kept at the token that it
reads, and is made from the previous depth's state at that token's parent. So every depth has the model's own rows and
targets, nothing is rolled from one sample into the next, and a shared prefix is still computed once.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relax_core.config import MtpConfig
from relax_core.modeling.attention import attention_over
from relax_core.modeling.forest import Forest
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.modeling.mtp import MTP_OUTPUT
from relax_core.modeling.scorer import take
from relax_core.samples import upload
from relax_megatron.layers import RmsNorm, summed_over_tensor_ranks
from relax_megatron.stage import Stage, Vocabulary
from relax_megatron.tokens import Tokens


class Depth(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        config, size = stage.config, stage.config.hidden_size
        self.enorm, self.hnorm, self.post_norm = (RmsNorm(config, size, config.layernorm_epsilon) for _ in range(3))
        self.eh_proj = nn.utils.skip_init(nn.Linear, 2 * size, size, bias=False)
        summed_over_tensor_ranks(self.eh_proj.weight)
        self.block = stage.build_layer(stage.bridge.config.num_hidden_layers - 1)

    def forward(self, stage: Stage, embedded: Tensor, previous: Tensor, tokens: Tokens) -> Tensor:
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(previous)], -1))
        return self.post_norm(stage.call_layer(self.block, hidden, tokens))


class PredictsAhead(Stage):
    """Goes in front of a bridge's own stage class.

    The input embeddings, with any images, travel down the pipeline in a second lane. The last stage then needs no
    copy of the embedding, nor of a tower.
    """

    lanes = 2

    def __init__(self, *args: Any, settings: MtpConfig) -> None:
        super().__init__(*args)
        self._settings = settings
        count = self.post_process * (1 if settings.repeat else settings.depths)
        self.depths = nn.ModuleList(Depth(self) for _ in range(count))
        self._embedded: list[Tensor] = []

    def attach(self, head: Head, *, compiles: bool) -> None:
        super().attach(head, compiles=compiles)
        kind = _DetachedVocabulary if self._settings.detach_head else Vocabulary
        self.depth_head = LogProbHead(None)
        self.depth_head.attach(kind(self.readout.weight, self.bridge, self.groups.tp), compiles=compiles)

    def embed(self, tokens: Tokens) -> Tensor:
        self._embedded = [super().embed(tokens)]
        return self._embedded[0]

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        if (both := received[0]) is not None:
            hidden, *self._embedded = both.split(1, 1)
            received = [hidden.contiguous()]
        super().set_input_tensor(received)

    def forward(self, tokens: Tokens) -> Tensor:
        return torch.cat([super().forward(tokens), self._embedded.pop()[: tokens.per_rank]], 1)

    def score(self, hidden: Tensor, tokens: Tokens) -> dict[str, Tensor]:
        settings, (hidden, embedded) = self._settings, hidden.split(1, 1)
        hidden = self.norm(hidden.contiguous())
        outputs = self.call_head(self.head, hidden, tokens)
        if tokens.for_reference:
            return outputs
        hidden = hidden.detach() if settings.detach_backbone else hidden
        embedded = (embedded.detach() if settings.detach_embedding else embedded).contiguous()
        parents, logps = tokens.sequence_share(upload(_parents(tokens.forest), hidden.device)), []
        for index in range(settings.depths):
            depth = self.depths[index % len(self.depths)]
            hidden = depth(self, embedded, take(tokens.gathered(hidden), parents), _from_position(index + 1, tokens))
            logps.append(self.call_head(self.depth_head, hidden, tokens)["logp"])
        return outputs | {MTP_OUTPUT: torch.stack(logps, -1)}


class _DetachedVocabulary(Vocabulary):
    def own_logits(self, hidden: Tensor) -> Tensor:
        return self.bridge.final_logits(F.linear(hidden, self.weight.detach()))


def _parents(forest: Forest) -> np.ndarray:
    """A root is its own."""
    parents = np.arange(len(forest.ids))
    for path in forest.paths:
        parents[path[1:]] = path[:-1]
    return parents


def _from_position(first: int, tokens: Tokens) -> Tokens:
    """The same tokens, of which those before the position `first` are seen by no other."""
    forest, cut = tokens.forest, copy(tokens)
    ends = np.where(forest.positions < first, np.arange(1, len(forest.ends) + 1, dtype=np.int32), forest.ends)
    cut.inputs = replace(tokens.inputs, attention=attention_over(replace(forest, ends=ends), tokens.ids.device))
    return cut
