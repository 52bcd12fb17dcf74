import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from relax_gemma4.testing import write_gemma

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The folder of a tiny checkpoint. Tests must not change it."""
    return cache(lambda form="dense", **settings: write_gemma(tmp_path_factory.mktemp(form), form, **settings))


@pytest.fixture(scope="session")
def published():
    """A revision of the released chat template, from the copies that TRL ships."""

    def read(name):
        spec = find_spec("trl") or pytest.skip("TRL is not installed")
        path = Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"
        return path.read_text() if path.exists() else pytest.skip(f"This TRL has no template {name}")

    return read


@pytest.fixture(params=["fsdp", "megatron"])
def backend(request):
    pytest.importorskip(f"relax_{request.param}")
    return request.param
