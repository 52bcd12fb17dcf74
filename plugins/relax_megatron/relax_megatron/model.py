"""This rank's stages, and where their parameters lie in transformers' weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from relax_core.checkpoints.pieces import Offsets
from relax_core.job import Job
from relax_core.modeling.heads import Head
from relax_core.modeling.placement import place
from relax_megatron.adapter_layers import add_adapters
from relax_megatron.bridge import MegatronBridge
from relax_megatron.cpu import redirect_cuda
from relax_megatron.layers import uses_transformer_engine
from relax_megatron.layout import Groups, Settings
from relax_megatron.lora import Adapters
from relax_megatron.mtp import Mtp
from relax_megatron.sources import Segment, Source, boxes_in, region, whole
from relax_megatron.stored import StoredWeights

# By the name of a weight.
Boxes = dict[str, dict[Offsets, Tensor]]


@dataclass(frozen=True, eq=False)
class Span:
    """Values for the elements of a flattened parameter, from `first` on."""

    parameter: Tensor
    first: int
    values: Tensor


@dataclass(frozen=True)
class Placement:
    source: Source
    segments: list[Segment]
    is_copy: bool  # of what another rank of the same replica has


class ShardedModel:
    def __init__(
        self, job: Job, layout: Settings, groups: Groups, bridge: MegatronBridge, head: Head,
        adapters: Adapters | None, mtp: Mtp | None = None,
    ) -> None:  # fmt: skip
        self.bridge, self._job, self.groups, self._adapters = bridge, job, groups.megatron, adapters
        self._stored, self._mtp = StoredWeights(job.model_path), mtp
        if not job.on_gpu:
            redirect_cuda()
        self.config = transformer_config(job, layout, bridge)
        indices = range(groups.megatron.pp.rank(), layout.stages, layout.pp)
        self.stages = [(mtp or bridge).stage(bridge, self.config, groups, index) for index in indices]
        self.shapes = bridge.shapes | (adapters.shapes if adapters else {}) | (mtp.shapes if mtp else {})
        self.placements: dict[Tensor, Placement] = {}
        sources = bridge.sources() | (mtp.sources if mtp else {})
        for stage in self.stages:
            place(stage, job.device, job.dtype)
            for name, tensor in chain(stage.named_parameters(), stage.named_buffers()):
                if name in sources or tensor.requires_grad:
                    is_tied_copy = name == "readout.weight" and bridge.is_tied
                    self._place(tensor, sources[name], is_copy=is_tied_copy)
                    tensor.detach().zero_()  # for the padding
            for parameter, source in add_adapters(stage, adapters, self.placements) if adapters else ():
                self._place(parameter, source)
            if mtp:
                mtp.choose_trained(stage)
            if job.compiles:
                stage.compile_layers()
        with job.ranks.failing_together():
            self.load(self.spans())
        if (last := self.stages[-1]).post_process:
            last.attach(head, compiles=job.compiles)
            place(head, job.device, job.dtype)
            for name, parameter in head.named_parameters("head"):
                self.shapes[name] = tuple(parameter.shape)
                self._place(parameter, whole(name))

        held = {(name, p.source.experts) for p in self.placements.values() for name in p.source.names}
        self._is_expert = dict(job.ranks.gather(list(held)))
        self.names = [name for name in bridge.weight_names if name in self._is_expert]

    @cached_property
    def _own(self) -> Boxes:
        """Not before the optimizer has moved the parameters into its buffers."""
        return self.boxes(self.spans(), copies=False)

    def activation_bytes(self) -> float:
        """Roughly what a token's forward pass keeps. A pipeline's first rank holds as much as all its layers would."""
        config = self.config
        attention = (config.num_attention_heads + config.num_query_groups) * config.kv_channels
        inner = config.ffn_hidden_size
        if config.num_moe_experts:
            inner = config.moe_router_topk * (config.moe_ffn_hidden_size + config.hidden_size)
        numbers = 4 * (config.hidden_size + attention + inner) * config.num_layers
        return numbers * self._job.dtype.itemsize / config.tensor_model_parallel_size

    def spans(self) -> Iterator[Span]:
        return (Span(parameter, 0, parameter.detach().view(-1)) for parameter in self.placements)

    def boxes(self, spans: Iterable[Span], *, copies: bool = True) -> Boxes:
        boxes: Boxes = defaultdict(dict)
        for span in spans:
            if copies or not self.placements[span.parameter].is_copy:
                for name, offsets, box in self._boxes_in(span):
                    boxes[name][offsets] = box
        return dict(boxes)

    def load(self, spans: Iterable[Span]) -> None:
        """Give them the starting weights. Each rank reads only its own parts."""
        for span in spans:
            source = self.placements[span.parameter].source
            for name, offsets, box in self._boxes_in(span):
                if (values := self._initial(name, source, offsets, box.shape)) is not None:
                    box.copy_(values)

    def whole(self, name: str, readable: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """All of a weight, in compute precision. Every rank must ask at once."""
        own = {offsets: readable(box) if readable else box for offsets, box in self._own.get(name, {}).items()}
        group = self.groups.tp_ep_pp if self._is_expert[name] else self.groups.mp
        return self.assembled(name, own, self._job.dtype, group)

    def assembled(self, name: str, own: dict[Offsets, Tensor], dtype: torch.dtype, group: Any = None) -> Tensor:
        """Exactly one rank of `group`, or else of the run, gives each element. A copy, so valid through an offload."""
        weight = torch.zeros(self.shapes[name], dtype=dtype, device=self._job.device)
        for offsets, box in own.items():
            weight[region(offsets, box.shape)] = box
        if dist.get_world_size(group) > 1:
            dist.all_reduce(weight.view(torch.uint8), group=group)  # As bytes, which keeps the sign of a zero.
        return weight

    def _place(self, tensor: Tensor, source: Source, *, is_copy: bool = False) -> None:
        group = self.groups.ep if source.experts else self.groups.tp
        segments = source.segments(self.shapes, tensor.shape, group.rank(), group.size())
        self.placements[tensor] = Placement(source, segments, is_copy or (source.dim is None and group.rank() > 0))

    def _boxes_in(self, span: Span) -> Iterator[tuple[str, Offsets, Tensor]]:
        return boxes_in(span.values, span.first, span.parameter.shape, self.placements[span.parameter].segments)

    def _initial(self, name: str, source: Source, offsets: Offsets, sizes: Sequence[int]) -> Tensor | None:
        """None for a head that keeps what it was built with."""
        if self._adapters and name in self._adapters.shapes:
            return self._adapters.initial(name)[region(offsets, sizes)]
        if self._mtp and name in self._mtp.shapes:
            return self._mtp.initial(name, self._stored, offsets, sizes)
        is_new_classifier = name == f"{self.bridge.outline.class_head}.weight" and not self._stored.has(name)
        if is_new_classifier or name not in self.bridge.shapes:
            return None
        return self._stored.read(name, self.shapes[name], source, offsets, sizes)


def transformer_config(job: Job, layout: Settings, bridge: MegatronBridge) -> TransformerConfig:
    settings = {
        # Only to pass its check: a stage chooses its own layers.
        "num_layers": -(-bridge.config.num_hidden_layers // layout.stages) * layout.stages,
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.interleave if layout.interleave > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1,
        "params_dtype": job.dtype,
        "pipeline_dtype": job.dtype,
        "bf16": job.dtype == torch.bfloat16,
        "perform_initialization": False,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        # Gradients are then plain sums, which the task divides once.
        "calculate_per_token_loss": True,
        # Batched, two interleaved ranks take each other's activations for gradients.
        "batch_p2p_comm": False,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",
    }
    sizes = bridge.sizes()
    fuses = uses_transformer_engine() and "num_moe_experts" in sizes
    return TransformerConfig(**settings | sizes, moe_permute_fusion=fuses)
