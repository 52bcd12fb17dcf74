"""Released chat templates, from the copies that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest


def published_template(name: str) -> str:
    """The test is skipped if there is none."""
    spec = find_spec("trl") or pytest.skip("TRL is not installed")
    path = Path(str(spec.origin)).parent / "chat_templates" / f"{name}.jinja"
    return path.read_text() if path.exists() else pytest.skip(f"This TRL has no template {name}")
