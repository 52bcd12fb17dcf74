"""The FSDP2 backend. It is also the default for one process, where it shards nothing."""

from relax_core import Component, hookimpl


@hookimpl
def relax_backends() -> list[Component]:
    return [Component("fsdp", "relax_fsdp.backend:Fsdp", "FSDP2 over any number of ranks, full or LoRA")]
