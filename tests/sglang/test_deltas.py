"""The encoding of deltas and the servers' loaders, on a plain model. These tests need no SGLang."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relax_core.builtin.sglang.delta import encoded, record_change
from relax_core.builtin.sglang.layout import Snapshot
from relax_core.builtin.sglang.loaders.relax_loaders import from_deltas

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.gpu


class Halves(torch.nn.Module):
    """It holds the right half of each row, as one rank of a tensor-parallel server does."""

    def __init__(self, whole, load=lambda target, source: target.copy_(source)):
        super().__init__()
        self.weight, self._load = torch.nn.Parameter(self.own(whole).clone()), load

    def own(self, whole):
        return whole.narrow(1, whole.shape[1] // 2, whole.shape[1] // 2)

    def load_weights(self, weights):
        for _, weight in weights:
            self._load(self.weight.data, self.own(weight))


def sent(old, new, model):
    snapshot = Snapshot(torch.empty(old.numel(), dtype=old.dtype))
    snapshot.keep("weight", old)
    about, data = encoded([record_change(snapshot, "weight", new)])
    from_deltas(model, [(json.dumps(about), data.to(DEVICE))])
    assert torch.equal(snapshot.weights["weight"].view(torch.uint8), new.cpu().view(torch.uint8))
    return len(data)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.sampled_from([torch.bfloat16, torch.float32]), st.integers(1, 70), st.sampled_from([0, 0.001, 0.05, 0.9]))
def test_every_bit_arrives(dtype, rows, share):
    generator = torch.Generator().manual_seed(rows)
    old = torch.randn(rows, 90, generator=generator).to(DEVICE, dtype)
    old[0, -1] = 0.0
    new = torch.where(torch.rand(old.shape, generator=generator).to(DEVICE) < share, old * 1.5, old)
    new[0, -2:] = torch.tensor([torch.inf, -0.0])
    size = sent(old, new, model := Halves(old))
    assert torch.equal(model.weight.data.view(torch.uint8), model.own(new).contiguous().view(torch.uint8))
    assert size <= min(new.nbytes, (dtype.itemsize + 1) * ((old != new).sum() + 2 + new.numel() / 255))


def test_a_loader_that_does_not_copy_is_found_out():
    old = torch.ones(8, 64, device=DEVICE)
    with pytest.raises(RuntimeError, match="not loaded by a plain copy"):
        sent(old, old, Halves(old, lambda target, source: target.zero_().add_(source)))
