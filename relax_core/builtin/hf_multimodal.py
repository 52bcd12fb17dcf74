"""A transformers model that has towers for images or audio in front of its decoder."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from relax_core import UserError
from relax_core.builtin.hf_model import STATE_NAMES, HfModel
from relax_core.interfaces.bridge import Attention
from relax_core.media import Media, MediaInputs
from relax_core.samples import step_mask, upload

MROPE_AXES = 3
# Qwen3-VL adds these to the hidden states of its first layers, at the tokens that the mask marks.
DEEPSTACK, DEEPSTACK_MASK = "deepstack_visual_embeds", "visual_pos_masks"


class _ReachedDecoder(Exception):
    pass


class HfMultimodal(HfModel):
    """Text goes straight to the decoder, so it costs what it would in a text model."""

    def __init__(self, network: PreTrainedModel, *, packs: bool, separate_head: bool) -> None:
        super().__init__(network, packs=packs, separate_head=separate_head)
        self.has_mrope = hasattr(network.base_model, "get_rope_index")

    @staticmethod
    def body(network: PreTrainedModel) -> PreTrainedModel:
        return network.get_decoder()

    @staticmethod
    def suits(network: PreTrainedModel) -> bool:
        return network.get_decoder() in network.base_model.children() and bool(network.config.sub_configs)

    def keep_towers(self, *, trained: bool) -> None:
        self.trains_towers = trained
        for parameter in self._tower_weights():
            parameter.requires_grad_(trained)

    def drop_towers(self) -> None:
        base = self.network.base_model
        self.keep_towers(trained=False)
        for name, child in list(base.named_children()):
            if child is not self.body(self.network):
                setattr(base, name, None)

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        rotary = self._rotary(positions[None])
        return self._trunk(input_ids=ids[None], position_ids=rotary, relax_attention=attention)[0]

    def hidden_with_media(self, ids: Tensor, media: MediaInputs, attention: Attention | None) -> Tensor:
        if attention is None:
            return self._trunk(**self._filled(ids, media.positions, media), attention_mask=torch.ones_like(ids))
        inputs = self._filled(ids[None], media.positions.unsqueeze(-2), media)
        return self._trunk(**inputs, relax_attention=attention)[0]

    def unpacked_first(self, ids: Tensor, media: MediaInputs) -> tuple[Tensor, Any]:
        return self._next(self._filled(ids, media.positions, media))

    def unpacked_next(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        if state:
            return self._next({"input_ids": ids[:, -1:], **state})
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return self._next({"input_ids": ids, "position_ids": self._rotary(positions)})

    def _next(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = self.body(self.network)(**inputs, use_cache=True)
        name = next(name for name in STATE_NAMES if output.get(name) is not None)
        state = {name: output[name], "position_ids": inputs["position_ids"][..., -1:] + 1}
        return self.logits(output.last_hidden_state[:, -1]), state

    def _rotary(self, positions: Tensor) -> Tensor:
        # In one form with and without media, so that compiled blocks see one kind of input.
        return positions.expand(MROPE_AXES, -1, -1) if self.has_mrope else positions

    def _filled(self, ids: Tensor, positions: Tensor, media: MediaInputs) -> dict[str, Any]:
        """The decoder's inputs. Slots go by place and not by id, so a sampled placeholder is a token like any other."""
        with torch.set_grad_enabled(self.trains_towers and torch.is_grad_enabled()):
            features, *deeper = self._encoded(media).index_select(1, media.sources).unbind()
        words = self.network.get_input_embeddings()(ids)
        slots = (media.rows // ids.shape[1], media.rows % ids.shape[1])
        embeddings = words.index_put(slots, features.to(words.dtype))
        inputs = {"inputs_embeds": embeddings, "position_ids": self._rotary(positions)}
        if not deeper:
            return inputs
        mask = torch.zeros(ids.numel(), dtype=torch.bool, device=ids.device).index_fill_(0, media.rows, True)
        return inputs | {DEEPSTACK: deeper, DEEPSTACK_MASK: mask.view_as(ids)}

    def _encoded(self, media: MediaInputs) -> Tensor:
        """All the parts' slots in order, as [layers, slots, hidden_size]: the embedding, then any deeper ones."""
        batches: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, features in enumerate(media.features):
            batches[tuple((name, tensor.shape[1:]) for name, tensor in features.items())].append(index)
        encoded: dict[int, Tensor] = {}
        for indices in batches.values():
            parts, features = [media.parts[index] for index in indices], media.features[indices[0]]
            joined = {name: torch.cat([media.features[index][name] for index in indices]) for name in features}
            layers = self._encode(parts, joined, media.rows.device)
            encoded.update(zip(indices, layers.split([len(part.slots) for part in parts], dim=1), strict=True))
        return torch.cat([encoded[index] for index in sorted(encoded)], dim=1)

    def _encode(self, parts: list[Media], features: dict[str, Tensor], device: torch.device) -> Tensor:
        """Run the model on the parts alone, as far as its decoder. Towers have no other way in that all share."""
        present = step_mask([len(part.ids) for part in parts])
        ids = np.zeros(present.shape, np.int64)
        ids[present] = np.concatenate([part.ids for part in parts])
        slots = np.concatenate([row * len(ids[0]) + part.slots for row, part in enumerate(parts)])
        tokens, mask = upload(ids, device), upload(present, device)
        given: dict[str, Any] = {}

        def stop(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            given.update(kwargs)
            raise _ReachedDecoder

        with self.body(self.network).register_forward_pre_hook(stop, with_kwargs=True), suppress(_ReachedDecoder):
            self.network.base_model(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=torch.zeros_like(tokens),
                use_cache=False,
                **features,
            )
        others = {name for name, value in given.items() if isinstance(value, Tensor | dict) and value is not mask}
        if others := others - {"inputs_embeds", "position_ids", DEEPSTACK_MASK}:
            raise UserError(
                f"model.path: {self.network.config.model_type} passes media to its decoder through "
                f"{', '.join(sorted(others))}, which the bridge hf cannot follow. It can train on text."
            )
        embeddings = given["inputs_embeds"].flatten(0, 1).index_select(0, upload(slots, device))
        return torch.stack([embeddings, *(given.get(DEEPSTACK) or ())])

    def _trunk(self, **inputs: Any) -> Tensor:
        hidden = super()._trunk(**inputs)
        if self.trains_towers and torch.is_grad_enabled():
            # Ranks reduce their gradients together, so one that has only text needs the towers' too.
            hidden = hidden + 0 * sum(weight.flatten()[0] for weight in self._tower_weights())
        return hidden

    def _tower_weights(self) -> list[nn.Parameter]:
        base, decoder = self.network.base_model, self.body(self.network)
        inside = [weight for child in base.children() if child is not decoder for weight in child.parameters()]
        return [*base.parameters(recurse=False), *inside]
