"""On import, megatron-core replaces the function by which torch unpickles a tensor with a stricter one of its own."""

import megatron.core  # noqa: F401
import torch


def keep_pickles_portable() -> None:
    """A pickle names that function. Under torch's name for it, a server with no megatron-core can read the tensor."""
    loader = torch.storage._load_from_bytes
    loader.__module__, loader.__qualname__ = "torch.storage", "_load_from_bytes"
