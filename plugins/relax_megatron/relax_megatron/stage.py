"""A run of the model's layers: what one rank holds, or one of several if the pipeline is interleaved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig, build_module
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from relax_core.interfaces.bridge import OutputLayer
from relax_core.modeling.compiling import compiled, mark_tokens
from relax_core.modeling.cpu_linear import linear
from relax_core.modeling.heads import Head
from relax_core.modeling.scorer import take
from relax_megatron.layers import RmsNorm, uses_transformer_engine
from relax_megatron.layout import Groups
from relax_megatron.tokens import Tokens

if TYPE_CHECKING:
    from relax_megatron.bridge import MegatronBridge


class Stage(MegatronModule):
    """`index` counts the stages of the whole pipeline. Hidden states are [tokens, 1, size]."""

    model_type = ModelType.encoder_or_decoder
    lanes = 1  # the second dimension of what passes between stages

    def __init__(self, bridge: MegatronBridge, config: TransformerConfig, groups: Groups, index: int) -> None:
        super().__init__(config)
        self.bridge, self.groups = bridge, groups.megatron
        pp, interleave = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
        stages, tp = pp * (interleave or 1), self.groups.tp
        self.pre_process, self.post_process = index == 0, index == stages - 1
        self.vp_stage = index // pp if interleave else None
        self.share_embeddings_and_output_weights = bridge.is_tied
        self.rotary = bridge.rotary()
        self._received: Tensor | None = None

        vocabulary = -(-bridge.config.vocab_size // tp.size()) * tp.size()
        if self.pre_process:
            self.embedding = tensor_parallel.VocabParallelEmbedding(
                vocabulary, config.hidden_size, init_method=config.init_method, config=config, tp_group=tp,
                reduce_scatter_embeddings=True,
            )  # fmt: skip
        # Where the layers do not divide evenly, the last stages have fewer: the head is there too.
        numbers = np.array_split(range(bridge.config.num_hidden_layers), stages)[index].tolist()
        self.layers = nn.ModuleDict({str(number): self.build_layer(number) for number in numbers})
        if self.post_process:
            self.norm = RmsNorm(config, config.hidden_size, config.layernorm_epsilon)
            rows = bridge.classes or vocabulary // tp.size()
            weight = nn.Parameter(torch.empty(rows, config.hidden_size, dtype=config.params_dtype))
            weight = self.embedding.weight if bridge.is_tied and self.pre_process else weight
            self.readout = Classifier(weight) if bridge.classes else Vocabulary(weight, bridge, tp)
        if bridge.is_tied and stages > 1 and (tied := self.shared_embedding_or_output_weight()) is not None:
            vars(tied)["shared_embedding"] = True  # The optimizer then cuts both copies alike.

    def build_layer(self, number: int) -> nn.Module:
        sizes = self.bridge.layer_sizes(number)
        config = self.config if sizes == self.bridge.layer_sizes(0) else replace(self.config, **sizes)
        spec, place = self.bridge.layer(number), {"pg_collection": self.groups, "vp_stage": self.vp_stage}
        return build_module(spec, config=config, layer_number=number + 1, add_layer_offset=False, **place)

    def compile_layers(self) -> None:
        """Those with no collective inside. Uncompiled, a small model's layers wait for the host."""
        if self.groups.tp.size() * self.groups.cp.size() == 1 and not uses_transformer_engine():
            self.config.bias_activation_fusion = False  # The compiler writes that kernel itself.
            for layer in self.layers.values():
                has_experts = any(isinstance(module, MoELayer) for module in layer.modules())
                part: Any = layer.self_attention if has_experts else layer
                part.forward = compiled(part.forward)

    def attach(self, head: Head, *, compiles: bool) -> None:
        head.attach(self.readout, compiles=compiles)
        self.head = head

    def forward(self, tokens: Tokens) -> Tensor:
        hidden = self.embed(tokens) if self._received is None else self._received[: tokens.per_rank]
        self._received = None
        tokens.rotary = self.rotary(hidden, self.positions(tokens))
        mark_tokens(tokens.rotary)
        for number in self.layers:
            hidden = self.run_layer(int(number), hidden, tokens)
        return hidden

    def embed(self, tokens: Tokens) -> Tensor:
        hidden = self.embedding(tokens.ids[None])
        if self.bridge.padding_id is None:
            return hidden
        # transformers gives this token's embedding no gradient.
        is_padding = tokens.sequence_share(tokens.inputs.ids) == self.bridge.padding_id
        return hidden.detach().where(is_padding[:, None, None], hidden)

    def positions(self, tokens: Tokens) -> Tensor:
        return tokens.context_share(tokens.inputs.positions)[None]

    def run_layer(self, number: int, hidden: Tensor, tokens: Tokens) -> Tensor:
        return self.call_layer(self.layers[str(number)], hidden, tokens)

    def call_layer(self, layer: Callable[..., Any], hidden: Tensor, tokens: Tokens) -> Tensor:
        if tokens.recomputes and torch.is_grad_enabled():
            return checkpoint(layer, hidden, attention_mask=tokens, use_reentrant=False, preserve_rng_state=False)[0]
        return layer(hidden, attention_mask=tokens)[0]

    def score(self, hidden: Tensor, tokens: Tokens) -> dict[str, Tensor]:
        """The head's outputs at `tokens.rows`, the same on every tensor-parallel rank."""
        return self.call_head(self.head, self.norm(hidden), tokens)

    def call_head(self, head: Head, normed: Tensor, tokens: Tokens) -> dict[str, Tensor]:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            normed, tensor_parallel_output_grad=False, group=self.groups.tp
        )
        return head(take(hidden.squeeze(1), tokens.rows), tokens.targets)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        (self._received,) = received

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return self.embedding.weight if self.pre_process else self.readout.weight if self.post_process else None


class Classifier(OutputLayer):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.hidden_size = weight, weight.shape[1]

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight.float())


class Vocabulary(OutputLayer):
    def __init__(self, weight: nn.Parameter, bridge: MegatronBridge, group: ProcessGroup) -> None:
        super().__init__()
        self.weight, self.hidden_size, self.bridge = weight, weight.shape[1], bridge
        self.vocabulary_part = _Part(self, group) if group.size() > 1 else None

    def logits(self, hidden: Tensor) -> Tensor:
        if not (part := self.vocabulary_part):
            return self.own_logits(hidden)
        return part.gathered(part.logits(part.enter(hidden)))[..., : self.bridge.config.vocab_size]

    def own_logits(self, hidden: Tensor) -> Tensor:
        return self.bridge.final_logits(linear(hidden, self.weight))


class _Part:
    def __init__(self, layer: Vocabulary, group: ProcessGroup) -> None:
        self.start, self.logits, self._group = group.rank() * len(layer.weight), layer.own_logits, group

    def enter(self, hidden: Tensor) -> Tensor:
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self._group)

    def gathered(self, values: Tensor) -> Tensor:
        return tensor_parallel.gather_from_tensor_model_parallel_region(values, self._group)
