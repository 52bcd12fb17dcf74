"""Finds the installed plugins and looks their components up by name."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from relax_core import hookspecs
from relax_core.errors import UserError, describe, suggest
from relax_core.hookspecs import HOOKS, Component

OUR_PACKAGES = {
    ("backend", "fsdp"): "relax-fsdp",
    ("backend", "megatron"): "relax-megatron",
    ("launcher", "ray"): "relax-ray",
    ("reward", "judge"): "relax-genrm",
    ("reward", "pairwise_judge"): "relax-genrm",
    ("task", "flow_grpo"): "relax-diffusion",
    ("task", "nft"): "relax-diffusion",
    ("bridge", "qwen_image"): "relax-qwen-image",
    ("bridge", "krea2"): "relax-krea2",
    ("agent", "conversation"): "relax-agents",
    ("estimator", "custom"): "relax-agents",
    ("command", "serve"): "relax-genrm",
}


@dataclass(frozen=True)
class Entry:
    component: Component
    package: str


class Registry:
    def __init__(self, points: Iterable[EntryPoint] | None = None) -> None:
        self.entries: dict[str, list[Entry]] = {kind: [] for kind in HOOKS}
        self.broken: dict[str, str] = {}
        found = entry_points(group="relax") if points is None else points
        for point in sorted(found, key=lambda point: point.value):
            package = point.dist.name if point.dist else point.name
            try:
                offered = _components_of(point.load())
            except Exception as error:
                self.broken[package] = describe(error)
                continue
            for kind, component in offered:
                self.entries[kind].append(Entry(component, package))

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(entry.component.name for entry in self.entries[kind]))

    def find(self, kind: str, name: str) -> Entry:
        matches = [entry for entry in self.entries[kind] if entry.component.name == name]
        if len(matches) > 1:
            packages = " and ".join(entry.package for entry in matches)
            raise UserError(f"The {kind} {name!r} is registered by both {packages}. Uninstall one.")
        if matches:
            return matches[0]
        package = OUR_PACKAGES.get((kind, name))
        advice = f"It comes with the package {package}." if package else suggest(name, self.names(kind))
        broken = "".join(f" The plugin {package} is broken ({why})." for package, why in self.broken.items())
        raise UserError(f"There is no {kind} named {name!r}. {advice}{broken}")

    def load(self, kind: str, name: str) -> type:
        entry = self.find(kind, name)
        target = entry.component.target
        try:
            return pkgutil.resolve_name(target) if isinstance(target, str) else target
        except Exception as error:
            raise UserError(f"The {kind} {name!r} of {entry.package} does not load: {describe(error)}") from error


def _components_of(plugin: object) -> list[tuple[str, Component]]:
    # A manager for each plugin, so that one with a misspelled hook takes no other down.
    manager = pluggy.PluginManager("relax")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    for hook in HOOKS.values():
        if hasattr(plugin, hook) and manager.parse_hookimpl_opts(plugin, hook) is None:
            raise TypeError(f"{hook} lacks the @hookimpl decorator")
    offered = [(kind, item) for kind, hook in HOOKS.items() for got in getattr(manager.hook, hook)() for item in got]
    for kind, item in offered:
        if not isinstance(item, Component):
            raise TypeError(f"{HOOKS[kind]} must return a list of Component, not of {type(item).__name__}")
    return offered
