"""Each layout against plain transformers, on real processes."""

import pytest
import torch
from relax_megatron.testing import Trainee, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]


def backend(settings):
    return [f"backend.{setting}" for setting in settings.split()]


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("llama", 1, ""),
        ("qwen2", 1, "micro_batch_tokens=1"),
        ("qwen3", 1, "activation_checkpointing=true"),
        ("qwen3_moe", 1, ""),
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
        ("qwen3_moe", 4, "pp=2 ep=2"),
        pytest.param("llama", 8, "cp=2 pp=2", marks=pytest.mark.long),
        pytest.param("qwen2", 8, "cp=2", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 8, "cp=2 tp=2 ep=2", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 8, "cp=2 tp=2 pp=2 interleave=2 ep=2", marks=pytest.mark.long),
    ],
)
def test_a_layout_trains_like_transformers(plain, kind, ranks, settings):
    on_ranks(ranks, plain(kind).check, *backend(f"micro_batch_tokens=64 {settings}"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_compiled_kernels_train_like_transformers(plain, kind):
    plain(kind).check("model.compile=true", "backend.micro_batch_tokens=100")
    in_bfloat16 = Trainee(plain(kind).model, "model.compile=true", "model.dtype=bfloat16")
    assert in_bfloat16.update() == pytest.approx(plain(kind).norms[0], rel=0.3)
