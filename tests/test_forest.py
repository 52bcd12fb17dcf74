import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relax_core.modeling.attention import TiledAttention
from relax_core.modeling.forest import Forest
from relax_core.modeling.packing import Packing
from relax_core.samples import Sample

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
sequence_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=7), min_size=1, max_size=8)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(sequence_lists, st.integers(1, 8))
def test_each_prefix_is_stored_once_and_sees_only_its_past(sequences, multiple):
    forest = Forest.of([np.array(sequence, np.int32) for sequence in sequences], multiple)
    assert forest.size == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})
    assert len(forest.ids) % multiple == 0
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert forest.ids[path].tolist() == sequence
        assert forest.positions[path].tolist() == list(range(len(sequence)))
        for depth, token in enumerate(path):
            assert [j for j in range(token + 1) if token < forest.ends[j]] == path[: depth + 1].tolist()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(sequence_lists, max_size=4), st.integers(1, 30))
def test_micro_batches_keep_every_sample_in_order_within_the_budget(groups, budget):
    groups = [[Sample(np.array([9, *s, 9], np.int32), np.arange(len(s) + 2) > 0) for s in group] for group in groups]
    batches = [batch.samples for batch in Packing(budget, True, torch.device("cpu")).in_order(groups)]
    assert [id(s) for batch in batches for s in batch] == [id(s) for group in groups for s in group]
    assert all(len(batch) == 1 or Forest.of([s.inputs for s in batch]).size <= budget for batch in batches)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(sequence_lists, max_size=9), st.integers(1, 60), st.booleans())
def test_balanced_micro_batches_keep_groups_whole_within_the_budget(groups, budget, packed):
    groups = [[Sample(np.array([9, *s, 9], np.int32), np.arange(len(s) + 2) > 0) for s in group] for group in groups]
    group_of = {id(sample): index for index, group in enumerate(groups) for sample in group}
    batches = Packing(budget, packed, torch.device("cpu")).balanced(groups)
    held = [{group_of[id(sample)] for sample in batch.samples} for batch in batches]
    assert sorted(id(sample) for batch in batches for sample in batch.samples) == sorted(group_of)
    assert sum(map(len, held)) == len(groups)
    assert all(len(its) == 1 or batch.tokens <= budget for its, batch in zip(held, batches, strict=True))


def separately(forest, q, k, v, scale, window, softcap):
    """Textbook attention on each sequence alone, in float64."""
    out = torch.zeros_like(q, dtype=torch.float64)
    for path in forest.paths:
        qs, ks, vs = (x[path].double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
        scores = torch.einsum("qhd,khd->hqk", qs, ks) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        hidden = (distance < 0) | (distance >= (window or len(path)))
        out[path] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden.to(q.device), -torch.inf).softmax(-1), vs)
    return out


@pytest.mark.parametrize("implementation", ["tiled", "kernel"])
@pytest.mark.parametrize(
    ("size", "window", "softcap", "dtype"),
    [
        (32, 0, 0.0, torch.float32),
        (24, 20, 1.5, torch.float32),
        (128, 0, 0.0, HALF),
        pytest.param(256, 66, 0.0, HALF, marks=pytest.mark.long),
        pytest.param(512, 0, 0.0, HALF, marks=pytest.mark.long),
        pytest.param(512, 65, 0.0, torch.float32, marks=pytest.mark.long),
    ],
)
def test_forest_attention_and_its_gradient_equal_separate_sequences(implementation, size, window, softcap, dtype):
    attention_class = TiledAttention
    if implementation == "kernel":
        attention_class = pytest.importorskip("relax_core.modeling.forest_kernels").KernelAttention
    rng = np.random.default_rng(0)
    prompt, other, reply = (rng.integers(0, 99, length, np.int32) for length in (70, 9, 30))
    tails = [reply, [*reply[:11], 100, 101], rng.integers(0, 99, 100 + 150 * (window > 64))]
    forest = Forest.of([*(np.array([*prompt, *tail], np.int32) for tail in tails), other], 128)
    torch.manual_seed(0)
    inputs = [torch.randn(len(forest.ids), heads, size).to(DEVICE, dtype).requires_grad_() for heads in (4, 2, 2)]
    direction = torch.randn(forest.size, 4, size, device=DEVICE)

    results = []
    for out in (
        attention_class(forest, DEVICE)(None, *inputs, 0.2, window, softcap),
        separately(forest, *inputs, 0.2, window, softcap),
    ):
        out = out[: forest.size].float()
        results.append([out, *torch.autograd.grad((out * direction).sum(), inputs)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).float().norm() / expected.float().norm() < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("size", "window", "softcap", "programs"),
    [(24, 0, 0.0, 1), (24, 0, 0.0, 24), (24, 40, 1.5, 24), pytest.param(512, 0, 0.0, 24, marks=pytest.mark.long)],
)
def test_the_decode_kernel_continues_what_the_prefill_kernel_cached(size, window, softcap, programs, monkeypatch):
    kernels = pytest.importorskip("relax_core.builtin.engine.paged_kernels")
    monkeypatch.setattr(kernels, "PROGRAMS", programs)
    rng = np.random.default_rng(0)
    prompt = rng.integers(0, 99, 150, np.int32)
    forest = Forest.of([np.array(ids, np.int32) for ids in ([*prompt, 1], [*prompt[:70], 200], [300])], 128)
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(forest.ids), heads, size, device=DEVICE) for heads in (6, 2, 2))
    q *= (24 / size) ** 0.5
    last = [path[-1] for path in forest.paths]
    cells = rng.permutation(len(forest.ids))
    store = torch.full((len(cells), 2, 2, size), torch.nan, device=DEVICE)
    layer = torch.nn.Module()
    layer.relax_store_address = torch.tensor([store.data_ptr()], device=DEVICE)
    prefill = kernels.PrefillAttention(kernels.KernelAttention(forest, DEVICE), torch.from_numpy(cells).to(DEVICE))
    prefill(layer, q, k, v, 0.2, window, softcap)
    store[cells[last]] = torch.nan

    table = torch.zeros(3, 160, dtype=torch.int32)
    for row, path in zip(table, forest.paths, strict=True):
        row[: len(path)] = torch.from_numpy(cells[path])
    decode = kernels.DecodeAttention(table.to(DEVICE), torch.from_numpy(forest.positions[last]).long().to(DEVICE))
    got = decode(layer, q[last], k[last], v[last], 0.2, window, softcap)
    expected = separately(forest, q, k, v, 0.2, window, softcap)[last]
    torch.testing.assert_close(got.double(), expected, atol=1e-5, rtol=0)
    assert torch.equal(store[cells], torch.stack([k, v], 1))
