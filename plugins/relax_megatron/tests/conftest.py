from functools import cache

import pytest
import torch

from relax_megatron.testing import PlainRun, write_model

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda kind="llama", **settings: write_model(tmp_path_factory.mktemp(kind), kind, **settings))


@pytest.fixture(scope="session")
def plain(tiny):
    return cache(lambda kind="llama", **settings: PlainRun(tiny(kind, **settings)))
