from relax_core import Component, hookimpl


@hookimpl
def relax_megatron_bridges():
    return [Component("gemma4_text", "outside_bridge:Alternating", "Sliding and global layers of different sizes")]
