"""Runs Relax on a Ray cluster."""

from relax_core import Component, hookimpl


@hookimpl
def relax_launchers() -> list[Component]:
    return [Component("ray", "relax_ray.launcher:Ray", "Ranks and servers on the GPUs of a running Ray cluster")]
