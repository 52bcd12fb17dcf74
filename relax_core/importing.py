"""Imports the function that `file.py:function` or `package.module:function` names."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from relax_core import UserError
from relax_core.errors import describe, suggest


def import_function(path: str) -> Callable[..., Any]:
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise UserError(f"write file.py:function or package.module:function, not {path!r}.")
    file = Path(source).expanduser()
    is_module = file.suffix != ".py" and all(part.isidentifier() for part in source.split("."))
    if not is_module and not (file.suffix == ".py" and file.is_file()):
        raise UserError(f"there is no Python file {source}.")
    try:
        with _importing_from(Path.cwd() if is_module else file.resolve().parent):
            module = importlib.import_module(source) if is_module else _import_file(file.resolve())
            function = attrgetter(name)(module) if hasattr(module, name.partition(".")[0]) else None
    except (Exception, SystemExit) as error:
        raise UserError(f"importing {source} failed. {describe(error)}") from error
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{source} has no function {name!r}. {suggest(name, known)}")
    return function


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder comes first for now. Then it comes last: late imports find it, and it hides none of the trainer's."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _import_file(file: Path) -> ModuleType:
    # Parts that share a file share its module, and a file called math.py replaces nothing.
    name = f"relax_reward_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
