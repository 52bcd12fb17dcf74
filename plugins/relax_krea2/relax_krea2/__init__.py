"""Krea-2, for the tasks of relax-diffusion."""

from relax_core import Component, hookimpl


@hookimpl
def relax_model_bridges() -> list[Component]:
    return [Component("krea2", "relax_krea2.bridge:Krea2Bridge", "Krea-2, from text to an image")]
