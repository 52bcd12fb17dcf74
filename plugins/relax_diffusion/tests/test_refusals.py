import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from relax_diffusion.model import ImageBridge

from relax_core.cli import main
from relax_core.testing.tiny import write_tiny_model


@pytest.fixture
def check(settings, capsys, monkeypatch):
    monkeypatch.setattr(ImageBridge, "load", lambda *_: pytest.fail("Weights were loaded."))

    def run(*overrides, code=2, command="check"):
        assert main([command, *settings, *overrides]) == code
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("task.height=20", "task.height must be a multiple of 8"),
        ("task.window=4", "task.window is 4"),
        ("task.transition=cps task.window_within=4", "only 3 steps can be noisy"),
        ("task.name=nft task.trained_steps=5", "task.trained_steps"),
        ("reward.name=f1", "scores text, but this task makes images"),
        ("reward.name=null", "reward.name is required"),
        ("reward.name=pickscore reward.path=/no/such/model", "does not exist"),
        ("engine.name=embedded", "Use image_embedded"),
        ("weight_sync.name=image_adapter", "needs engine.name=image_workers"),
        ("engine.name=image_workers weight_sync.name=image_adapter", "needs model.lora.rank"),
        ("engine.name=image_sglang", "Set task.same_latent=false"),
        ("engine.name=image_sglang task.name=nft", "cannot serve task.name=nft"),
        ("loss.name=ppo", "for language models"),
        ("data.system_prompt=paint", "data.system_prompt is for language models"),
        ("estimator.name=gae", "needs a critic"),
        ("rollout.group_size=1", "at least 2"),
        ("rollout.staleness=2", "at most 1"),
        ("model.lora.rank=2 model.lora.targets=[to_qq]", "Did you mean to_q"),
        ("data.max_prompt_tokens=3", "longer than 3 tokens"),
    ],
)
def test_a_mistake_is_named_before_weights_load(check, overrides, words):
    assert words in check(*overrides.split())


def test_text_and_image_components_do_not_mix(check, checkpoint, tmp_path, capsys):
    text_model, data = f"model.path={write_tiny_model(tmp_path / 'llama')}", f"data.path={tmp_path}/prompts.txt"
    assert "makes text, but the task flow_grpo" in check(text_model)
    for overrides, words in [
        ([f"model.path={checkpoint()}"], "Set task.name"),
        ([text_model, "reward.name=ocr"], "scores images, but this task makes text"),
        ([text_model, "engine.name=image_embedded"], "samples images"),
    ]:
        assert main(["check", data, *overrides]) == 2
        assert words in capsys.readouterr().err


def test_a_quantised_transformer_is_refused(check, checkpoint, tmp_path):
    config = shutil.copytree(checkpoint(), tmp_path / "model") / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert "is quantised" in check(f"model.path={tmp_path}/model")


def test_long_prompts_are_left_out_and_counted(check, tmp_path):
    assert "6 prompts over 13 tokens are left out" in check("data.max_prompt_tokens=13", code=0)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "x" * 508}) + '\n{"prompt": "a cat"}\n')
    shown = check(f"data.path={tmp_path}/rows.jsonl", command="data", code=0)
    assert "left out, over 507 tokens" in shown and "a cat" in shown


def test_each_plain_line_is_a_prompt(job_of, tmp_path):
    (tmp_path / "prompts.txt").write_bytes('\ufeffa "café", {x}\r\n\r\nsecond'.encode())
    job = job_of()
    rows = job.task.prepare(job)._prompts[""]
    assert [(row.prompt, row.place[-5:]) for row in rows] == [('a "café", {x}', "row 1"), ("second", "row 3")]


def test_a_gated_model_says_how_to_get_access(check, monkeypatch, tmp_path):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        try:
            assert "Ask for access at https://huggingface.co/someone/gated" in check("model.path=someone/gated")
        finally:
            hub.shutdown()


def test_an_estimator_for_agents_is_refused(check):
    pytest.importorskip("relax_agents")
    assert "reads an agent's episodes" in check("estimator.name=custom", "estimator.function=math:sqrt")
