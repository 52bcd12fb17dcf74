import json
from functools import partial

import torch
from relax_sprig.__main__ import write_random_checkpoint
from relax_sprig.bridge import SprigBridge
from safetensors.torch import load_file

from relax_core.testing.contracts import BridgeContract
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job


def plain_logits(config, weights, ids):
    """Sprig on one sequence, from its files alone: no modules, no packing and an explicit mask."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    positions = torch.arange(len(ids))
    distance = positions[:, None] - positions
    angles = positions[:, None] / 10_000 ** torch.linspace(0, 1, config["width"] // 2)
    stream = weights["embedding.weight"][ids] + torch.cat([angles.sin(), angles.cos()], -1)
    for index in range(config["layers"]):
        block = f"blocks.{index}"
        x = norm(f"{block}.norm", stream)
        q, k, v, gates, up = (linear(f"{block}.{name}", x) for name in ("query", "key", "value", "gate", "up"))
        unseen = (distance < 0) | (distance >= (config["window"] if index % 2 else len(ids)))
        heads = [
            (query @ k.T / k.shape[1] ** 0.5).masked_fill(unseen, -torch.inf).softmax(-1) @ v * gate.sigmoid()
            for query, gate in zip(q.chunk(config["heads"], -1), gates.split(1, -1), strict=True)
        ]
        stream = stream + linear(f"{block}.mix", torch.cat(heads, -1)) + linear(f"{block}.down", up.clamp(min=0) ** 2)
    return linear("head", norm("norm", stream))


class TestSprigBridge(BridgeContract):
    component = "sprig"

    def write_checkpoint(self, folder):
        write_random_checkpoint(folder, vocab_size=VOCAB_SIZE + 61)

    def plain_forward(self, checkpoint):
        config = json.loads((checkpoint / "config.json").read_text())
        return partial(plain_logits, config, load_file(checkpoint / "model.safetensors"))

    def test_the_model_type_chooses_the_bridge(self):
        assert isinstance(tiny_job(self.checkpoint).bridge, SprigBridge)
