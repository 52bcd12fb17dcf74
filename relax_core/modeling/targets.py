"""The layers that LoRA adapts. Apart from peft, which is slow to import, so that a check is quick."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from relax_core import UserError
from relax_core.errors import suggest
from relax_core.interfaces.bridge import Model


def target_layers(model: Model, wanted: list[str]) -> dict[str, nn.Module]:
    in_blocks = {module for block in model.blocks() for module in block.modules()}
    if not model.adapts_routers:
        in_blocks -= {module for router in model.routers() for module in router.modules()}
    linear = {
        name: module
        for name, module in model.network.named_modules()
        if module in in_blocks and type(module) in (nn.Linear, Conv1D)
    }
    for target in wanted:
        if not any(name.endswith(f".{target}") for name in linear):
            known = {name.rpartition(".")[2] for name in linear}
            raise UserError(f"model.lora.targets: the blocks have no linear layer {target}. {suggest(target, known)}")
    suffixes = tuple(f".{target}" for target in wanted) or ""
    return {name: module for name, module in linear.items() if name.endswith(suffixes)}
