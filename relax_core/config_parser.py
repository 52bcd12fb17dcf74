"""Turns a YAML file and `key=value` overrides into checked dataclasses."""

import dataclasses
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_args, get_origin, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from relax_core.config import Config
from relax_core.errors import UserError, suggest
from relax_core.options import check_options
from relax_core.registry import Registry

Key = tuple[str | int, ...]

# These sections reach services, so they may be given keys.
SECRET_SECTIONS = ("reward", "engine", "judges", "teachers", "agent")


def load_config(path: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    layers = [_read_file(Path(path))] if path else []
    layers += [_read_override(override) for override in overrides]
    config = _parse(Config, layers, key="")
    config.model.path = os.path.expanduser(config.model.path)  # A shell leaves the ~ in model.path=~/model.
    written = OmegaConf.to_container(OmegaConf.merge({}, *map(dict, layers)))
    config.references = dict(_references(written))
    return config


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back as `config`."""
    return OmegaConf.to_yaml(storable(config))


def storable(config: Config) -> dict[str, Any]:
    """The settings as `dump_config` spells them, with no secret from the environment."""
    return _escaped(dataclasses.asdict(config), config.references)


def parse_options[T](schema: type[T], *layers: Mapping[str, Any], key: str = "") -> T:
    """An instance of the dataclass `schema`; later layers win. Errors name their key under `key`.

    The values are taken as they stand, since `load_config` has already resolved them.
    """
    return _parse(schema, [_escaped(layer, {}) for layer in layers], key)


def build(registry: Registry, kind: str, name: str, options: Mapping[str, Any], *, key: str) -> Any:
    """The registered component `name`, with its options."""
    try:
        schema = registry.load(kind, name)
    except UserError as error:
        raise UserError(f"{key}.name: {error}") from error
    # A component with no options needs no decorator; one that adds options without it would ignore them.
    if "__dataclass_fields__" not in vars(schema):
        schema = dataclasses.dataclass(schema)
    return parse_options(schema, options, key=key)


def _references(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str) and key[0] in SECRET_SECTIONS and "${oc.env:" in value:
        # With a default, since an export must open the config where the variable is not set.
        yield key, re.sub(r"(\$\{oc\.env:\s*\w+\s*)\}", r"\1,''}", value)
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(item, (*key, name))


def _escaped(value: Any, references: Mapping[Key, str], key: Key = ()) -> Any:
    """`value` with its text spelled so that OmegaConf finds no interpolation in it, but for `references`."""
    if isinstance(value, str):
        return references.get(key) or re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, Mapping):
        return {name: _escaped(item, references, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, references, (*key, index)) for index, item in enumerate(value)]
    return value


def _parse[T](schema: type[T], layers: Sequence[Mapping[str, Any]], key: str) -> T:
    prefix = f"{key}." if key else ""
    for layer in layers:
        _check_keys(schema, layer, prefix)
    try:
        parsed = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), *map(dict, layers)))
    except MissingMandatoryValue as error:
        raise UserError(f"{prefix}{error.full_key} is required.") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{prefix}{error.full_key or ''}: {str(error).splitlines()[0]}") from error
    check_options(parsed, key)
    return cast(T, parsed)


def _read_file(path: Path) -> Mapping[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except UnicodeError as error:
        raise UserError(f"The config {path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        raise UserError(f"The config {path} is not valid YAML: {_yaml_fault(error, text)}") from error
    except (OSError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"The config {path} must hold sections such as `model:`, not a list.")
    # A section whose lines are all commented out reads as null.
    return {str(name): {} if section is None else section for name, section in content.items()}


def _yaml_fault(error: yaml.MarkedYAMLError, text: str) -> str:
    """Quotes the lines at fault, so that a tab or a no-break space shows."""
    lines = text.split("\n")
    marks = [mark.line for mark in (error.context_mark, error.problem_mark) if mark]
    if "mapping values" in str(error.problem):  # The line above lacks a colon, or the space after it.
        marks += [line - 1 for line in marks]
    quoted = [f"\n  line {line + 1}: {lines[line]!r:.120}" for line in sorted(set(marks)) if 0 <= line < len(lines)]
    return f"{error.problem}.{''.join(quoted)}"


def _read_override(override: str) -> Mapping[str, Any]:
    if "=" not in override:
        raise UserError(f"Expected key=value, not {override!r}.")
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([override])))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {override!r}. Values are YAML, so put quotes around text: {error}") from error


def _check_keys(schema: Any, values: Mapping[str, Any], prefix: str) -> None:
    hints = get_type_hints(schema)
    known = [field.name for field in dataclasses.fields(schema)]
    for name, value in values.items():
        if name not in known:
            raise UserError(f"Unknown key {prefix}{name}. {suggest(str(name), known)}")
        hint = hints[name]
        is_dict = get_origin(hint) is dict
        if (is_dict or dataclasses.is_dataclass(hint)) and not isinstance(value, Mapping):
            example = "name" if is_dict else dataclasses.fields(hint)[0].name
            raise UserError(f"{prefix}{name} is a section, not a value. Set a key in it, as in {name}.{example}=...")
        if hint == list[str] and isinstance(value, str) and "${" not in value:
            raise UserError(f"{prefix}{name} is a list. Put brackets around it, as in [{value}].")
        is_not_text = hint in (str, str | None) and isinstance(value, Mapping | list | bool)
        if is_not_text or (hint == list[str] and isinstance(value, list) and bool in map(type, value)):
            raise UserError(f"{prefix}{name} must be text, but YAML reads it as {value!r:.80}. Put quotes around it.")
        if dataclasses.is_dataclass(hint):
            _check_keys(hint, value, f"{prefix}{name}.")
        elif is_dict and dataclasses.is_dataclass(item_schema := get_args(hint)[1]):
            for item_name, item in value.items():
                if isinstance(item, Mapping):
                    _check_keys(item_schema, item, f"{prefix}{name}.{item_name}.")
