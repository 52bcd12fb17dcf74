"""Samples with given experts, and what transformers' Qwen3-MoE makes of them: a reference for routing replay."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relax_core.interfaces.bridge import Experts
from relax_core.samples import Sample
from relax_core.testing.tiny import VOCAB_SIZE


def routed_groups(experts: Experts) -> list[list[Sample]]:
    """With random experts, and a "weight" for each trained token.

    In each group, one sample has other experts in mid-prompt, and one has none.
    """
    rng = np.random.default_rng(0)

    def drawn(tokens: int) -> np.ndarray:
        scores = rng.random((tokens, len(experts.layers), experts.count))
        return scores.argsort(-1)[..., : experts.top_k].astype(np.uint8)

    groups: list[list[Sample]] = []
    for length, replies in ((9, [3, 17, 1, 8]), (1, [9, 9, 2]), (14, [40, 2, 5])):
        prompt, shared = rng.integers(1, VOCAB_SIZE, length, np.int32), drawn(length)
        groups.append([])
        for member, steps in enumerate(replies):
            ids = np.append(prompt, rng.integers(1, VOCAB_SIZE, steps, np.int32))
            routes = np.concatenate([shared, drawn(steps - 1)])
            if member == 1:
                routes[length // 2] = (routes[length // 2] + 1) % experts.count
            signals = {"weight": rng.normal(size=steps).astype(np.float32)}
            groups[-1].append(Sample(ids, np.arange(len(ids)) >= length, signals, (), None if member == 2 else routes))
    return groups


def plain_experts(network: nn.Module, ids: np.ndarray, top_k: int) -> np.ndarray:
    scores = network(torch.from_numpy(ids).long()[None], output_router_logits=True).router_logits
    return torch.stack(scores, 1).topk(top_k).indices.numpy()


def plain_logprobs(network: nn.Module, sample: Sample, temperature: float = 1.0) -> Tensor:
    """At the trained tokens."""
    ids = torch.from_numpy(sample.ids).long()
    routers = [module for name, module in network.named_modules() if name.endswith("mlp.gate")]
    with ExitStack() as hooks:
        if sample.experts is not None:
            for router, given in zip(routers, torch.tensor(sample.experts).long().unbind(1), strict=True):
                hooks.enter_context(router.register_forward_hook(partial(_sent_to, given)))
        logprobs = (network(ids[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[sample.trained[1:], 0]


def _sent_to(given: Tensor, router: Any, _: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    weights = output[0].softmax(-1).gather(1, given)
    return output[0], weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights, given
