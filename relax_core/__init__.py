"""What a plugin needs to register. Importing this loads nothing heavy."""

from relax_core.errors import RunError, UserError
from relax_core.hookspecs import Component, hookimpl
from relax_core.options import option

__all__ = ["Component", "RunError", "UserError", "hookimpl", "option"]
