"""Sends each token to the experts that the sampler chose."""

from collections.abc import Callable, Iterable
from typing import Any

from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from relax_core.interfaces.bridge import Experts
from relax_core.modeling.routing import replayed
from relax_megatron.stage import Stage


def add_replay(stages: Iterable[Stage], experts: Experts) -> None:
    for stage in stages:
        for column, number in enumerate(experts.layers):
            if str(number) in stage.layers:
                layer = stage.layers[str(number)]
                (router,) = (module for module in layer.modules() if isinstance(module, TopKRouter))
                router.router_replay = replay = _Replay(column)
                layer.register_forward_pre_hook(replay.before_layer, with_kwargs=True)


class _Replay:
    """Unlike megatron-core's own, it keeps no queue, so a pipeline may recompute micro-batches in any order."""

    def __init__(self, column: int) -> None:
        self._column = column
        self._given: Tensor | None = None

    def before_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        tokens, self._given = kwargs["attention_mask"], None
        if tokens.inputs.experts is not None and not tokens.for_reference:
            self._given = tokens.sequence_share(tokens.inputs.experts[:, self._column], -1)

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: Any, top_groups: Any, choose: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        own = choose(scores, top_k, groups, top_groups)
        return own if self._given is None else replayed(scores, own[1], self._given)
