"""On a real diffusion server of SGLang, on the CPU."""

import json
import shlex
from pathlib import Path

import httpx2
import pytest
import torch
from diffusers import AutoencoderKLQwenImage
from relax_diffusion.testing import tiny_parts

ROOT = Path(__file__).parents[3]
COMMAND = shlex.quote(str(ROOT / "scripts" / "sglang-diffusion-cpu"))
IS_INSTALLED = (ROOT / ".sglang" / "installed.txt").exists()

pytestmark = [pytest.mark.long, pytest.mark.skipif(not IS_INSTALLED, reason="Run scripts/install-sglang")]


def test_the_servers_log_probs_are_the_trainers_at_every_version(job_of, tmp_path):
    torch.manual_seed(0)
    parts = tiny_parts() | {"vae": AutoencoderKLQwenImage(base_dim=4)}
    pipeline = pytest.importorskip("relax_qwen_image.testing").tiny_pipeline(parts, in_channels=64, out_channels=16)
    pipeline.save_pretrained(tmp_path / "model")
    engine = ["engine.name=image_sglang", f"engine.command={json.dumps(COMMAND)}", "task.same_latent=false"]
    shape = [f"model.path={tmp_path}/model", "task.height=32", "task.width=48", "task.guidance=2", "eval.holdout=1"]
    job = job_of(*engine, *shape, "optim.lr=0.03", "task.kl_coef=1e-6")
    trainer = job.task.prepare(job)
    with trainer.started():
        before = trainer.evaluate().picture
        assert trainer.evaluate().picture == before
        for step, job.task.transition in enumerate(["sde", "cps", "sde"], 1):
            metrics = trainer.step(step).metrics
            assert metrics["logprob_gap"] < 1e-5 and metrics["reward/std"] > 0
        assert metrics["kl"] > 1e-2  # A server with old weights would be about this far off.
        assert trainer.evaluate().picture != before
        (url,) = trainer._sampler.engine._processes
        assert httpx2.post(f"{url}/rollout/generate", json={"prompt": "a"}, trust_env=False).status_code == 401
