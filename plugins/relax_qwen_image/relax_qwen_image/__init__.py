"""Qwen-Image, for the tasks of relax-diffusion."""

from relax_core import Component, hookimpl


@hookimpl
def relax_model_bridges() -> list[Component]:
    return [Component("qwen_image", "relax_qwen_image.bridge:QwenImageBridge", "Qwen-Image, from text to an image")]
