"""Gemma 4, dense and with experts, on either backend."""

from relax_core import Component, hookimpl


@hookimpl
def relax_model_bridges() -> list[Component]:
    return [Component("gemma4", "relax_gemma4.bridge:Gemma4Bridge", "Gemma 4, on text and images")]


@hookimpl
def relax_megatron_bridges() -> list[Component]:
    return [Component("gemma4", "relax_gemma4.megatron_bridge:Gemma4", "Gemma 4, dense and with experts, on text")]


@hookimpl
def relax_loss_mask_dialects() -> list[Component]:
    return [Component("gemma4", "relax_gemma4.dialect:Gemma4Dialect", "Gemma 4's turns, reasoning and tool calls")]
