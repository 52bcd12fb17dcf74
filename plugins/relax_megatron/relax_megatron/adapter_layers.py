"""Adds adapters to Megatron's layers. One that joins several of transformers' weights has an adapter for each.

Tensor-parallel ranks hold an adapter whole, and use the part that goes with their weight.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from relax_megatron.experts import ALIGNMENT, expert_parameter, grouped_linear
from relax_megatron.layers import summed_over_tensor_ranks
from relax_megatron.lora import Adapters
from relax_megatron.sources import Source, by_expert, whole
from relax_megatron.stage import Stage

if TYPE_CHECKING:
    from relax_megatron.model import Placement


def add_adapters(
    stage: Stage, adapters: Adapters, placements: Mapping[Tensor, Placement]
) -> Iterator[tuple[nn.Parameter, Source]]:
    """Freeze the stage, but for a classifier's head, and give each new parameter."""
    stage.requires_grad_(False)
    if stage.post_process and stage.bridge.classes:
        stage.readout.requires_grad_(True)
    for layer in list(stage.modules()):
        placement = placements.get(dict(layer.named_parameters(recurse=False)).get("weight"))  # type: ignore[arg-type]
        if placement and any(map(adapters.adapts, placement.source.names)):
            kind = _OnExperts if placement.source.experts else _OnInputs if placement.source.dim else _OnOutputs
            layer.adapter = adapter = kind(adapters, stage, placement, layer.weight)
            layer.register_forward_hook(adapter.after)
            yield from adapter.sources


class _Adapter(nn.Module):
    def __init__(self, adapters: Adapters, stage: Stage, placement: Placement, weight: Tensor) -> None:
        super().__init__()
        self._adapters, self._group, self._segments = adapters, stage.groups.tp, placement.segments
        self._names = list(filter(adapters.adapts, placement.source.names))
        self.a, self.b = nn.ParameterList(), nn.ParameterList()
        self.sources: list[tuple[nn.Parameter, Source]] = []
        for name in self._names:
            for parameters, half in zip((self.a, self.b), adapters.halves(name), strict=True):
                if placement.source.experts:
                    parameter = expert_parameter(weight.new_empty(len(weight), *adapters.shapes[half][1:]))
                else:
                    summed_over_tensor_ranks(parameter := nn.Parameter(weight.new_empty(adapters.shapes[half])))
                parameters.append(parameter)
                self.sources.append((parameter, (by_expert if placement.source.experts else whole)(half)))

    def after(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not (scale := self._adapters.scale):
            return output
        if isinstance(output, Tensor):
            return output.add(self(*inputs), alpha=scale)
        return output[0].add(self(*inputs), alpha=scale), *output[1:]


class _OnOutputs(_Adapter):
    def __init__(self, adapters: Adapters, stage: Stage, placement: Placement, weight: Tensor) -> None:
        super().__init__(adapters, stage, placement, weight)
        # For each of the layer's rows, which of all the adapters' it is. The one after those is zero.
        *starts, end = accumulate((len(b) for b in self.b), initial=0)
        start_of, rows = dict(zip(self._names, starts, strict=True)), torch.full((len(weight),), end)
        for part in self._segments:
            if part.name in start_of:
                rows[part.local : part.local + part.length] = (
                    start_of[part.name] + part.start + torch.arange(part.length)
                )
        self._rows = rows.to(weight.device)

    def forward(self, x: Tensor) -> Tensor:
        low = tensor_parallel.gather_from_sequence_parallel_region(F.linear(x, torch.cat([*self.a])), group=self._group)
        return F.linear(low, F.embedding(self._rows, F.pad(torch.block_diag(*self.b), (0, 0, 0, 1))))


class _OnInputs(_Adapter):
    def forward(self, x: Tensor) -> Tensor:
        (part,) = self._segments
        low = F.linear(x, self.a[0].narrow(1, part.start, part.length))
        return F.linear(tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, self._group), self.b[0])


class _OnExperts(_Adapter):
    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        padding = -self.b[0].shape[-1] % ALIGNMENT
        a, b = F.pad(self.a[0], (0, 0, 0, padding)), F.pad(self.b[0], (0, padding))
        return grouped_linear(grouped_linear(x, a, ends), b, ends)
