"""Reads secrets from the environment, which keeps them out of the saved config."""

import os

from relax_core.errors import UserError


def read_token(variable: str, setting: str) -> str:
    token = os.environ.get(variable, "").strip()
    # The name is not shown, in case the token itself was put in its place.
    if not token:
        raise UserError(f"the environment variable that {setting} names is not set.")
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"the token in the variable that {setting} names must be one line of ASCII.")
    return token
