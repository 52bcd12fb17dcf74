import os
from functools import cache

import pytest
import torch
from relax_gemma4.testing import write_gemma

from relax_core.testing.templates import published_template

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The folder of a tiny checkpoint. Tests must not change it."""
    return cache(lambda form="dense", **settings: write_gemma(tmp_path_factory.mktemp(form), form, **settings))


@pytest.fixture(scope="session")
def published():
    return published_template


@pytest.fixture(params=["fsdp", "megatron"])
def backend(request):
    pytest.importorskip(f"relax_{request.param}")
    return request.param
