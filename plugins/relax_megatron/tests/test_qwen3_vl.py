"""Qwen3-VL against transformers' own forward pass, one unpacked sample at a time."""

import json

import pytest
import torch
from PIL import Image
from relax_megatron.testing import TEMPERATURE, PlainRun, Trainee, on_ranks, plain_inputs
from safetensors.torch import load_file
from transformers import AutoModelForMultimodalLM

from relax_core import UserError
from relax_core.cli import main
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]


class PlainVl(PlainRun):
    def __init__(self, model, groups, *, trains_tower):
        network = AutoModelForMultimodalLM.from_pretrained(model, attn_implementation="eager")
        network.model.visual.requires_grad_(trains_tower)
        super().__init__(model, network, groups)

    def logprobs(self, sample):
        inputs = plain_inputs(sample)
        logits = self.network(**inputs).logits[0, :-1, :VOCAB_SIZE][sample.trained[1:]]
        return (logits / TEMPERATURE).log_softmax(-1).gather(1, inputs["input_ids"].T[sample.trained])[:, 0]


@pytest.fixture(scope="module")
def with_tower(vl, pictured):
    return PlainVl(vl, pictured, trains_tower=True)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, "", marks=pytest.mark.gpu),
        (2, "tp=2"),
        (4, "pp=2 activation_checkpointing=true"),
        pytest.param(8, "tp=2 cp=2 pp=2", marks=pytest.mark.long),
    ],
)
def test_a_layout_trains_the_model_and_its_tower_like_transformers(with_tower, ranks, settings):
    overrides = (f"backend.{one}" for one in ["micro_batch_tokens=128", *settings.split()])
    on_ranks(ranks, with_tower.check, "bridge.train_towers=true", *overrides)


def test_each_frame_is_encoded_on_one_rank_and_a_frozen_tower_stays(vl, pictured):
    plain = PlainVl(vl, pictured, trains_tower=False)
    parts = {media.digest: media for group in pictured for sample in group for _, media in sample.media}
    patches = sum(len(x) for media in parts.values() for name, x in media.features.items() if "pixel" in name)

    def run():
        trainee, seen = plain.check("backend.cp=2"), []
        tower = trainee.backend._model.stages[0].visual
        tower.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        trainee.backend.predict(pictured if trainee.job.ranks.is_first else [], "logp")
        shares = trainee.job.ranks.gather(seen)
        assert sum(shares) == patches
        assert max(shares) < 0.6 * patches

    on_ranks(2, run)


@pytest.mark.parametrize("reads_media", [False, True])
def test_import_and_export_keep_every_byte(vl, pictured, tmp_path, reads_media):
    def run():
        trainee = Trainee(vl, "backend.pp=2", "bridge.train_towers=true", groups=pictured if reads_media else ())
        assert any("visual" in name for name in trainee.weights()) == reads_media
        trainee.backend.export(tmp_path)

    on_ranks(2, run)
    assert (tmp_path / "model.safetensors").read_bytes() == (vl / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["run.ranks=4", "backend.pp=4"], "4 stages give the first 1 of the model's layers, but its tower feeds 2"),
        (["model.lora.rank=2", "bridge.train_towers=true"], "bridge.train_towers cannot be set"),
    ],
)
def test_what_cannot_run_is_refused(vl, settings, message):
    with pytest.raises(UserError, match=message):
        _ = tiny_job(vl, ["backend.name=megatron", *settings]).backend


@pytest.mark.long
@pytest.mark.parametrize("trains_tower", [False, True])
def test_rl_on_images_gives_what_it_does_on_fsdp(vl, settings_of, tmp_path, trains_tower):
    pytest.importorskip("relax_fsdp")
    settings = [*settings_of("rl", vl), f"bridge.train_towers={trains_tower}", "run.steps=2", "optim.lr=3e-4"]
    Image.effect_noise((40, 24), 64).save(tmp_path / "noise.png")
    rows = [{"prompt": f"<image>{n}?", "images": ["noise.png"]} if n % 3 else {"prompt": f"{n}?"} for n in range(10)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def relax(*arguments):
        assert main(list(arguments)) == 0

    relax("train", *settings, f"run.dir={tmp_path}/fsdp")
    layout = ["backend.name=megatron", "backend.tp=2", "backend.pp=2"]
    on_ranks(4, relax, "train", *settings, *layout, f"run.dir={tmp_path}/megatron")
    on_ranks(1, relax, "export", f"{tmp_path}/megatron", f"{tmp_path}/out", "--float32")
    expected, *ours = (load_file(tmp_path / x / "model.safetensors") for x in ("fsdp/model", "megatron/model", "out"))
    torch.testing.assert_close(ours, [expected, expected], atol=1e-4, rtol=0)
