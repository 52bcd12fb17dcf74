from contextlib import nullcontext

import numpy as np
import pytest
import torch

from relax_core.modeling.heads import LogProbHead
from relax_core.samples import Sample
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job, write_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SAMPLES = [
    Sample(ids, np.arange(40) > 9) for ids in np.random.default_rng(0).integers(0, VOCAB_SIZE, (4, 40), np.int32)
]


def start(model, dtype):
    job = tiny_job(model, [f"model.dtype={dtype}", "run.deterministic=true", "backend.micro_batch_tokens=512"])
    return job.component("backend", "fsdp").start(job, LogProbHead(VOCAB_SIZE), reference=True)


def trained(backend, pause):
    for _ in range(3):
        for sample in SAMPLES[:2]:
            with pause():  # The second time, with half a gradient.
                weights = {name: weight.clone() for name, weight in backend.weights()}
            backend.accumulate(
                [backend.packing.of([sample])], lambda out, _: (out["logp"] * out["reference/logp"]).sum()
            )
        backend.finish_gradient(1.0)
        backend.apply_gradient(1e-2)
    return weights | backend.state()


@pytest.mark.parametrize(("dtype", "bytes_freed"), [("bfloat16", 18), ("float32", 16)])
def test_offloading_frees_all_but_the_weights_and_changes_no_bit(tmp_path, dtype, bytes_freed):
    model = write_tiny_model(tmp_path, "qwen3", hidden_size=256, intermediate_size=1024)
    backend = start(model, dtype)
    parameters, before = sum(weight.numel() for _, weight in backend.weights()), torch.cuda.memory_allocated()
    with backend.offloaded():
        assert before - torch.cuda.memory_allocated() >= bytes_freed * parameters
    expected = trained(start(model, dtype), nullcontext)
    torch.testing.assert_close(trained(backend, backend.offloaded), expected, atol=0, rtol=0)
