from relax_core import Component, hookimpl


@hookimpl
def relax_model_bridges() -> list[Component]:
    return [Component("sprig", "relax_sprig.bridge:SprigBridge", "Checkpoints whose model_type is sprig")]
