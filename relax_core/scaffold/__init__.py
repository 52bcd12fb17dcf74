"""Writes a new plugin package from the files under templates/."""

import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import NamedTuple

from relax_core.errors import UserError, suggest
from relax_core.hookspecs import HOOKS
from relax_core.registry import Registry


class Kind(NamedTuple):
    class_suffix: str
    summary: str


KINDS = {
    "bridge": Kind("Bridge", "Loads a transformers model, and can freeze its embeddings"),
    "estimator": Kind("Estimator", "Reward minus the group's mean, within a limit"),
    "dialect": Kind("Dialect", "Replies between <|assistant|> and <|end|>, as in Phi-3"),
    "weight_sync": Kind("Sync", "Copies each weight to the engine through host memory"),
    "engine": Kind("EngineFactory", "Samples one reply at a time, with no cache"),
}

# Each file of the package, and its template.
LAYOUT = {
    "pyproject.toml": "common/pyproject.toml",
    "README.md": "common/README.md",
    "{module}/__init__.py": "common/registration.py",
    "{module}/{kind}.py": "{kind}/component.py",
    "tests/test_{kind}_registration.py": "common/test_registration.py",
    "tests/test_{kind}.py": "{kind}/test_component.py",
}


def write_plugin(kind: str, name: str, parent: Path) -> Path:
    """Write the package relax-NAME under `parent`, and return its folder."""
    kind = kind.replace("-", "_")
    if kind not in KINDS:
        raise UserError(f"There is no kind of plugin named {kind!r}. {suggest(kind, KINDS)}")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UserError(f"{name!r} cannot name a plugin. Use lowercase words joined by _ or -, such as my_{kind}.")
    words = re.split("[-_]", name)
    module = "_".join(["relax", *words])
    if owners := [entry.package for entry in Registry().entries[kind] if entry.component.name == name]:
        raise UserError(f"The {kind} {name!r} is already registered by {owners[0]}. Choose another name.")
    if find_spec(module):
        raise UserError(f"A package named {module} is already installed. Choose another name.")
    fields = {
        "kind": kind,
        "name": name,
        "module": module,
        "package": module.replace("_", "-"),
        "cls": "".join(map(str.capitalize, words)) + KINDS[kind].class_suffix,
        "hook": HOOKS[kind],
        "summary": KINDS[kind].summary,
    }
    # With hyphens, so that Python cannot take the folder for the module inside it.
    folder = parent / fields["package"]
    try:
        folder.mkdir()
        _fill(folder, fields)
    except FileExistsError as error:
        raise UserError(f"{folder} already exists. Move it, or choose another name.") from error
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}.") from error
    return folder


def _fill(folder: Path, fields: dict[str, str]) -> None:
    for target, source in LAYOUT.items():
        template = files(__name__).joinpath(f"templates/{source.format_map(fields)}.tmpl").read_text("utf-8")
        path = folder / target.format_map(fields)
        path.parent.mkdir(exist_ok=True)
        path.write_text(Template(template).substitute(fields), "utf-8")
