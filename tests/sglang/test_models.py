"""Kinds of model and of server that each need servers of their own."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image
from transformers import AutoModelForCausalLM

from relax_core.interfaces.engine import Request
from relax_core.testing.contracts.model import PROMPTS, ModelContract, requests
from relax_core.testing.routing import plain_experts
from relax_core.testing.tiny_media import write_tiny_media_model

from .support import PATIENCE_SECONDS, ROOT

pytestmark = pytest.mark.slow


class TestExperts(ModelContract):
    kind, component, model_type, tolerance = "engine", "sglang", "qwen3_moe", 1e-4

    def test_fused_experts_are_synced_and_their_choices_reported(self, sglang_command):
        self.options = {"command": sglang_command}
        self.job.replays_routing = True
        asked = [*requests(), Request(PROMPTS[0], 50, seed=7)]
        with self.running_engine() as engine:
            weights = self.changed_weights()
            for version, name in enumerate(["broadcast", "shared", "delta", "delta"]):
                for weight in weights.values():
                    weight.view(-1)[version::20] += 0.3
                with engine.paused():
                    self.job.build("weight_sync", name, {}, key="weight_sync").push(weights.items(), engine, version)
                futures = engine.submit(asked)
                futures[0].result(PATIENCE_SECONDS)
                engine.offload()  # The long reply goes on in another call.
                engine.onload()
                replies, checkpoint = [future.result(PATIENCE_SECONDS) for future in futures], self.saved(weights)
                self.assert_sampled_from(checkpoint, asked, replies)
                plain = AutoModelForCausalLM.from_pretrained(checkpoint)
                for request, reply in zip(asked, replies, strict=True):
                    expected = plain_experts(plain, np.append(request.prompt, reply.ids[:-1]), 2)
                    np.testing.assert_array_equal(np.sort(reply.experts), np.sort(expected))


def test_the_trainer_sees_the_images_that_the_server_saw(train, sglang_command, tmp_path):
    sizes, rows = [(48, 24), (30, 57), (200, 100)], [{"prompt": "Why?", "images": []}]
    for index, (width, height) in enumerate(sizes):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (height, width, 3), np.uint8)).save(
            tmp_path / f"{index}.png"
        )
        rows.append(
            {"prompt": "<image>" * (index + 1) + "What?", "images": [f"{tmp_path}/{n}.png" for n in range(index + 1)]}
        )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = write_tiny_media_model(tmp_path / "model")
    run = train(
        f"model.path={model}", "engine.name=sglang", f"engine.command={sglang_command}", "weight_sync.name=shared"
    )
    assert min(run.series("grad_norm")) > 0
    assert max(run.series("logprob_gap")) < 1e-4


@pytest.mark.long
def test_prefill_and_decode_on_servers_of_their_own(train, sglang_command, tiny):
    if subprocess.run([ROOT / ".sglang/bin/python", "-c", "import mooncake.engine"], check=False).returncode:
        pytest.skip("It needs mooncake-transfer-engine-non-cuda in .sglang, and libibverbs")
    pool = ["engine.name=sglang", f"engine.command={sglang_command}", "engine.servers=2", "engine.prefill_servers=1"]
    run = train(f"model.path={tiny('qwen3_moe')}", *pool, "weight_sync.name=broadcast", "rollout.top_p=0.9")
    assert min(run.series("grad_norm")) > 0
    assert max(run.series("logprob_gap")) < 1e-4
