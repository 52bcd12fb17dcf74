"""A transformers causal LM, run through its own layers with the attention swapped."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from relax_core.builtin.hf_export import HfExport
from relax_core.builtin.hf_routers import routers_in
from relax_core.interfaces.bridge import Attention, LanguageModel
from relax_core.modeling.pretrained import SWAPPED

# The names under which transformers' models take and return what they remember between tokens.
STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class HfModel(LanguageModel):
    """Without `separate_head` the whole network is the trunk, and its logits stand in for hidden states."""

    network: PreTrainedModel

    def __init__(self, network: PreTrainedModel, *, packs: bool, separate_head: bool) -> None:
        super().__init__()
        self.network, self.packs, self.separate_head = network, packs, separate_head
        config = network.config.get_text_config()
        self.hidden_size = self._head().weight.shape[-1] if separate_head else config.vocab_size
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._takes = inspect.signature(network.forward).parameters.keys()
        self._export = HfExport(network, classifier=bool(self.class_head))
        if packs:
            self.body(network).set_attn_implementation(SWAPPED)

    @staticmethod
    def body(network: PreTrainedModel) -> PreTrainedModel:
        return network.base_model

    def _head(self) -> Any:
        return self.network.get_output_embeddings()

    @staticmethod
    def stock_output(network: PreTrainedModel, ids: Tensor) -> Tensor:
        """What a fast path must reproduce at every position, through transformers' own forward pass."""
        return network(input_ids=ids, use_cache=False).logits

    def output(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden)

    def blocks(self) -> Sequence[nn.Module]:
        stacks = [module for module in self.network.get_decoder().modules() if isinstance(module, nn.ModuleList)]
        return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=()))

    def routers(self) -> Sequence[nn.Module]:
        return list(routers_in(self.blocks()).values())

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self._trunk(input_ids=ids[None], position_ids=positions[None], relax_attention=attention)[0]

    def unpacked_hidden(self, ids: Tensor) -> Tensor:
        return self._trunk(input_ids=ids, attention_mask=torch.ones_like(ids))

    def _trunk(self, **inputs: Any) -> Tensor:
        if self.separate_head:
            return self.body(self.network)(**inputs, use_cache=False).last_hidden_state
        return self.network(**inputs, use_cache=False).logits

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.separate_head:
            return hidden
        logits = self._head()(hidden)
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits

    def unpacked_next(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        options = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        new_ids = ids[:, -1:] if state else ids
        output = self.network(input_ids=new_ids, use_cache=True, **options, **(state or {}))
        kept = [name for name in STATE_NAMES if name in self._takes and output.get(name) is not None]
        return output.logits[:, -1], {name: output[name] for name in kept[:1]}

    def save(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str] = ()) -> None:
        self._export.write(weights, folder, untrained)

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self._export.as_stored(weights)


class HfClassifier(HfModel):
    class_head = "score"

    def _head(self) -> Any:
        return self.network.score

    @staticmethod
    def stock_output(network: PreTrainedModel, ids: Tensor) -> Tensor:
        return network.base_model(input_ids=ids, use_cache=False).last_hidden_state

    def output(self, hidden: Tensor) -> Tensor:
        return hidden  # A class or two would be too few numbers to compare.

    def logits(self, hidden: Tensor) -> Tensor:
        # A regression needs more digits than bfloat16 has.
        return nn.functional.linear(hidden.float(), self._head().weight.float())
