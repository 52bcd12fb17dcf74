"""transformers' Gemma 4, run on a packed forest."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from relax_core.interfaces.bridge import Attention, LanguageModel
from relax_core.media import MediaInputs
from relax_core.modeling.pretrained import SWAPPED
from relax_gemma4.images import ImageAttention

DECODER = "model.language_model."


def capped(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    cap = config.final_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap else logits


class Gemma4Model(LanguageModel):
    network: Any
    adapts_routers = False

    def __init__(self, network: Any, whole: LanguageModel, *, trains_towers: bool) -> None:
        """`network` may lack towers. `whole` is an outline that has them, and writes the checkpoint's layout."""
        super().__init__()
        self.network, self.trains_towers = network, trains_towers
        self._save, self._as_stored = whole.save, whole.as_stored
        self._unbuilt = dict(whole.network.named_parameters())
        for name, _ in network.named_parameters():
            del self._unbuilt[name]
        self._config = network.config.text_config
        self.hidden_size = self._config.hidden_size
        self._decoder.set_attn_implementation(SWAPPED)
        for weight in self._tower_weights():
            weight.requires_grad_(trains_towers)
        if not self._config.num_kv_shared_layers:
            # Two layers would keep their keys for no reader, and be compiled apart from the others.
            for layer in self._decoder.layers:
                layer.self_attn.store_full_length_kv = False
        for embedding in self._decoder.children():
            if hasattr(embedding, "embed_scale"):
                # Loading rounded it to the checkpoint's precision, which may be less than the run's.
                embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, dtype=torch.float32)

    @property
    def _decoder(self) -> Any:
        return self.network.model.language_model

    def blocks(self) -> Sequence[nn.Module]:
        return list(self._decoder.layers)

    def routers(self) -> Sequence[nn.Module]:
        return [layer.router for layer in self._decoder.layers if layer.enable_moe_block]

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self._trunk(positions, attention, input_ids=ids[None])

    def hidden_with_media(self, ids: Tensor, media: MediaInputs, attention: Attention | None) -> Tensor:
        assert attention
        ids = ids.index_fill(0, media.rows, self._config.pad_token_id)[None]
        words = self._decoder.embed_tokens(ids)
        inputs = {"inputs_embeds": words.index_copy(1, media.rows, self._encoded(media).to(words.dtype)[None])}
        if self._config.hidden_size_per_layer_input:
            inputs["per_layer_inputs"] = self._decoder.get_per_layer_inputs(ids)
        if self._config.use_bidirectional_attention == "vision":
            attention = ImageAttention(attention, media, self._config.sliding_window)
        return self._trunk(media.positions, attention, **inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        return capped(self.network.lm_head(hidden), self._config)

    def save(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str] = ()) -> None:
        whole = ChainMap[str, Tensor](self._unbuilt, weights)  # type: ignore[arg-type]
        self._save(whole, folder, {*untrained, *self._unbuilt})

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self._as_stored(weights)

    def _encoded(self, media: MediaInputs) -> Tensor:
        features = {name: torch.cat([image[name] for image in media.features]) for name in media.features[0]}
        with torch.set_grad_enabled(self.trains_towers and torch.is_grad_enabled()):
            images = self.network.model.get_image_features(features["pixel_values"], features["image_position_ids"])
            return torch.cat(images.pooler_output).index_select(0, media.sources)

    def _trunk(self, positions: Tensor, attention: Attention, **inputs: Tensor) -> Tensor:
        hidden = self._decoder(
            **inputs, position_ids=positions[None], relax_attention=attention, use_cache=False,
            attention_mask=dict.fromkeys(self._config.layer_types),
        ).last_hidden_state[0]  # fmt: skip
        if self.trains_towers and torch.is_grad_enabled():
            # Ranks reduce their gradients together, so one that has only text needs the tower's too.
            hidden = hidden + 0 * sum(weight.flatten()[0] for weight in self._tower_weights())
        return hidden

    def _tower_weights(self) -> list[nn.Parameter]:
        towers = (child for child in self.network.model.children() if child is not self._decoder)
        return [weight for tower in towers for weight in tower.parameters()]
