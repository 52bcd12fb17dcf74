"""Lists the settings, from the dataclasses that declare them."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from relax_core.config import Config, PartSettings, RewardSettings
from relax_core.errors import UserError, suggest
from relax_core.hookspecs import HOOKS
from relax_core.registry import Registry

# The sections that hold models by name.
SERVED = ("teachers", "judges")


def describe_options(section: str | None) -> Iterator[str]:
    """The core's sections, or one section. A component's section is listed for each installed component."""
    sections = {field.name: field.default_factory for field in dataclasses.fields(Config)}
    if section is not None and section not in sections:
        raise UserError(f"There is no section {section!r}. {suggest(section, sections)}")
    if section in HOOKS:
        for shared in (RewardSettings, PartSettings) if section == "reward" else ():
            yield from _lines(shared, section)
        registry = Registry()
        for name in registry.names(section):
            yield f"{section}.name={name}"
            yield from (f"  {line}" for line in _lines(registry.load(section, name), section))
        return
    if section in SERVED:
        from relax_core.served import ServedSettings, TeacherSettings

        yield from _lines(TeacherSettings if section == "teachers" else ServedSettings, f"{section}.NAME")
        yield from ["docs/judges.md lists the keys that relax-genrm adds."] if section == "judges" else []
        return
    for name, schema in sections.items():
        if name in HOOKS or name in SERVED:
            if section is None:
                yield f"{name}.{'name' if name in HOOKS else 'NAME'}\n    See `relax options {name}`."
        elif section in (None, name):
            yield from _lines(schema, name)


def _lines(schema: Any, key: str) -> Iterator[str]:
    for field in dataclasses.fields(schema) if dataclasses.is_dataclass(schema) else ():
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(default):
            yield from _lines(type(default), f"{key}.{field.name}")
            continue
        value = " (required)" if default in ("???", dataclasses.MISSING) else f"={json.dumps(default, default=str)}"
        choices = field.metadata.get("choices")
        yield f"{key}.{field.name}{value}"
        yield f"    {field.metadata.get('help', '')}" + (f" One of: {', '.join(choices)}." if choices else "")
