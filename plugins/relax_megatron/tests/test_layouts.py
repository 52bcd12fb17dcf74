"""Each layout against plain transformers, on real processes."""

from functools import partial

import pytest
import torch
from relax_megatron.testing import PlainRun, Trainee, on_ranks, uneven_groups
from torch._dynamo.testing import CompileCounter

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]


def backend(settings):
    return [f"backend.{setting}" for setting in settings.split()]


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        pytest.param("llama", 1, "", marks=pytest.mark.gpu),
        pytest.param("qwen2", 1, "micro_batch_tokens=1", marks=pytest.mark.gpu),
        pytest.param("qwen3", 1, "activation_checkpointing=true", marks=pytest.mark.gpu),
        pytest.param("qwen3_moe", 1, "", marks=pytest.mark.gpu),
        ("qwen3", 3, ""),
        ("qwen2", 2, "tp=2"),
        ("qwen3", 4, "tp=4"),
        ("llama", 3, "pp=3"),
        ("qwen3", 2, "pp=2 interleave=2"),
        ("qwen3", 4, "cp=4"),
        ("llama", 4, "pp=2"),
        ("llama", 4, "tp=2 pp=2 interleave=2"),
        ("qwen3", 4, "tp=2 cp=2"),
        ("qwen3_moe", 2, "tp=2"),
        ("qwen3_moe", 4, "ep=2"),
        ("qwen3_moe", 4, "tp=2 cp=2 ep=4"),
        pytest.param("llama", 8, "cp=2 pp=2", marks=pytest.mark.long),
        pytest.param("qwen2", 8, "cp=2", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 8, "cp=2 tp=2 ep=2", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 8, "cp=2 tp=2 pp=2 interleave=2 ep=2", marks=pytest.mark.long),
    ],
)
def test_a_layout_trains_like_transformers(plain, kind, ranks, settings):
    on_ranks(ranks, plain(kind).check, *backend(f"micro_batch_tokens=64 {settings}"))


def test_ranks_keep_step_when_one_has_all_the_samples_or_none_has_any(tiny):
    def run():
        trainee = plain.check(*backend("micro_batch_tokens=30 pp=2 interleave=2 ep=2"))
        trainee.groups = []
        assert trainee.backend.predict([], "logp") == []
        assert trainee.update() == 0

    plain = PlainRun(tiny("qwen3_moe"), groups=uneven_groups()[:1])
    on_ranks(4, run)


@pytest.mark.gpu
def test_the_layers_are_one_graph_and_share_it(tiny, monkeypatch):
    def run():
        backend, counter = Trainee(model).backend, CompileCounter()
        monkeypatch.setattr("relax_megatron.stage.compiled", partial(torch.compile, backend=counter, fullgraph=True))
        (stage,) = backend._model.stages
        tokens = Tokens(backend.packing.of(uneven_groups()[1]), backend._groups, recomputes=False)
        expected = stage(tokens)
        stage.compile_layers()
        torch.testing.assert_close(stage(tokens), expected)
        assert counter.frame_count == 1

    from relax_megatron.tokens import Tokens

    model = tiny("qwen3")
    on_ranks(1, run)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_compiled_kernels_train_like_transformers(plain, kind):
    plain(kind).check("model.compile=true", "backend.micro_batch_tokens=100")
    in_bfloat16 = Trainee(plain(kind).model, "model.compile=true", "model.dtype=bfloat16")
    assert in_bfloat16.update() == pytest.approx(plain(kind).norms[0], rel=0.3)
