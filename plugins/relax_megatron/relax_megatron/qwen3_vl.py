"""Qwen3-VL: Qwen3's layers behind transformers' vision tower, whose frames the ranks of the first stage share out."""

from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers.initialization import no_init_weights

from relax_core.interfaces.bridge import LanguageModel
from relax_core.media import MediaInputs
from relax_core.modeling.packing import deal
from relax_core.modeling.scorer import take
from relax_core.samples import upload
from relax_megatron.bridge import MegatronBridge
from relax_megatron.bridges import Qwen3
from relax_megatron.layers import summed_over_tensor_ranks
from relax_megatron.layout import Groups
from relax_megatron.sources import Source, whole
from relax_megatron.stage import Stage
from relax_megatron.tokens import Tokens, padded

TOWER = "model.visual"


class Frame(NamedTuple):
    """An image, or a moment of a video. The tower attends within one, so any rank can encode it alone."""

    patches: Tensor
    grid: tuple[int, int, int]


class Qwen3VlStage(Stage):
    def __init__(self, bridge: MegatronBridge, config: TransformerConfig, groups: Groups, index: int) -> None:
        super().__init__(bridge, config, groups, index)
        self._ranks = groups.stage
        self._deeper: list[Tensor] = []
        if self.pre_process and bridge.reads_media:
            outline: Any = bridge.outline.network.get_submodule(TOWER)
            with no_init_weights():
                self.visual = type(outline)(outline.config).eval().requires_grad_(bridge.outline.trains_towers)
            for parameter in self.visual.parameters():
                summed_over_tensor_ranks(parameter)

    def embed(self, tokens: Tokens) -> Tensor:
        words = super().embed(tokens)
        if not (media := tokens.inputs.media):
            return words
        encoded, places = self._encoded(_frames_of(media), tokens, words)
        filled = torch.full_like(tokens.inputs.ids, -1).index_put_((media.rows,), places[media.sources])
        own = tokens.sequence_share(filled, -1)
        is_slot = (own >= 0)[:, None, None]
        features, *self._deeper = take(encoded, own.clamp(min=0)).where(is_slot, 0).split(1, 1)
        return features.where(is_slot, words)

    def positions(self, tokens: Tokens) -> Tensor:
        if not (media := tokens.inputs.media):
            return super().positions(tokens)
        return tokens.context_share(media.positions.T).T[:, None]

    def run_layer(self, number: int, hidden: Tensor, tokens: Tokens) -> Tensor:
        hidden = super().run_layer(number, hidden, tokens)
        return hidden + self._deeper.pop(0) if self._deeper else hidden

    def _encoded(self, frames: list[Frame], tokens: Tokens, like: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks' features as [rows, the embedding and the deeper ones, size], and the row of each slot."""
        slots = np.array([len(frame.patches) // self.visual.spatial_merge_unit for frame in frames])
        shares = deal(slots.tolist(), self._ranks.size)
        longest = max(int(slots[share].sum()) for share in shares)
        starts = np.zeros_like(slots)
        for rank, share in enumerate(shares):
            starts[share] = rank * longest + slots[share].cumsum() - slots[share]
        places = np.concatenate([start + np.arange(count) for start, count in zip(starts, slots, strict=True)])

        if own := [frames[index] for index in shares[self._ranks.rank]]:
            grids = upload(np.array([frame.grid for frame in own]), like.device)
            output = self.visual(torch.cat([frame.patches for frame in own]), grids)
            features = torch.stack([output.pooler_output, *output.deepstack_features], 1)
        else:
            features = like.new_zeros(0, 1 + len(self.visual.deepstack_visual_indexes), like.shape[-1])
            # The others wait for this rank in the backward pass too.
            features.requires_grad_(next(self.visual.parameters()).requires_grad)
        return tokens.gathered(padded(features, longest)), upload(places, like.device)


def _frames_of(media: MediaInputs) -> list[Frame]:
    frames: list[Frame] = []
    for part, features in zip(media.parts, media.features, strict=True):
        (patches,) = (tensor for name, tensor in features.items() if name.startswith("pixel_values"))
        (grids,) = (array.tolist() for name, array in part.features.items() if name.endswith("grid_thw"))
        grids = [(1, height, width) for count, height, width in grids for _ in range(count)]
        frames += map(Frame, patches.split([height * width for _, height, width in grids]), grids)
    return frames


class Qwen3Vl(Qwen3):
    prefix = "model.language_model."
    stage = Qwen3VlStage
    reads_media = True

    def __init__(self, outline: LanguageModel) -> None:
        super().__init__(outline)
        tower: Any = outline.network.get_submodule(TOWER)
        self.first_stage_layers = len(tower.deepstack_visual_indexes)

    def sources(self) -> dict[str, Source]:
        tower = (name for name in self.weight_names if name.startswith(TOWER) and self.reads_media)
        return super().sources() | {name.removeprefix("model."): whole(name) for name in tower}

    def leaves_out(self, name: str) -> bool:
        return name.startswith(TOWER) and not self.reads_media
