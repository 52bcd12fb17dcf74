import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from peft import PeftModel
from PIL import Image
from relax_diffusion.sampler import Sampler
from safetensors.torch import load_file, save_file

from relax_core.cli import main
from relax_core.storage import runs

NFT = ["task.name=nft", "task.trained_steps=2", "task.ema_ramp=0.2", "task.ref_coef=0.1"]
LORA = "model.lora.rank=4"


@pytest.mark.parametrize("overrides", [[], [LORA], ["model.dtype=bfloat16"]], ids=["full", "lora", "bfloat16"])
def test_the_sampler_follows_the_trainer(train, overrides):
    run = train("task.kl_coef=0.1", "task.guidance=2", "estimator.name=global_std", *overrides)
    assert max(run.series("logprob_gap")) < (1e-3 if "model.dtype=bfloat16" in overrides else 1e-5)
    assert run.series("policy_shift") == [0, 0, 0]
    assert run.series("kl")[0] == 0 < run.series("kl")[2]


@pytest.mark.parametrize("several", ["optim.minibatches=3", "optim.epochs=2"])
def test_later_updates_are_clipped_against_the_steps_first_weights(train, several):
    (line,) = train(several, "run.steps=1").metrics
    assert line["logprob_gap"] < 1e-6 and line["policy_shift"] > 1e-4 and 0 < line["clipped"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [["task.kl_coef=0.1"], [*NFT, "rollout.staleness=1"], [*NFT, LORA, "rollout.staleness=1", "model.dtype=bfloat16"]],
    ids=["flow_grpo", "async nft", "async nft with lora"],
)
def test_a_resumed_run_equals_an_unbroken_one(checkpoint, train, tmp_path, overrides):
    family = "krea2" if NFT[0] in overrides else "qwen_image"
    overrides = [*overrides, f"model.path={checkpoint(family)}", "eval.holdout=1", "eval.every=2", "run.steps=4"]
    whole = train(*overrides, "checkpoint.every=2")
    shutil.copytree(whole.folder, cut := tmp_path / "cut")
    for later in ("checkpoints/step-000004", "model"):
        shutil.rmtree(cut / later)
    train(*overrides, folder=cut)
    assert main(["compare", str(whole.folder), str(cut)]) == 0


@pytest.mark.parametrize("staleness", [0, 1])
def test_nft_trains_against_the_average_that_sampled(job_of, staleness):
    job = job_of(*NFT, f"rollout.staleness={staleness}", "run.steps=4")
    trainer, plain, seen = job.task.prepare(job), Sampler(job), []
    averages = [{name: weight.detach().clone() for name, weight in job.load_model().network.named_parameters()}]
    rows = job.task.rows
    job.task.rows = lambda group, most: seen.append(group) or rows(group, most)
    with trainer.started():
        for step in range(1, 5):
            assert trainer.step(step).metrics["staleness/max"] == min(staleness, step - 1)
            decay, state = min(0.2 * step, 0.5), trainer.state().tensors["model"]
            averages.append(
                {name: decay * old + (1 - decay) * state[f"weights/{name}"] for name, old in averages[-1].items()}
            )
            plain.load_weights(averages[max(step - 1 - staleness, 0)].items())
            expected = plain.sample(seen[-1].order.request)
            torch.testing.assert_close(seen[-1].rollout.latents, expected.latents, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(seen[-1].rollout.probed, expected.probed, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("qwen_image", 0), ("krea2", 4)])
def test_diffusers_loads_every_export_and_paints_the_last_grid(
    checkpoint, job_of, train, piped, tmp_path, family, lora
):
    overrides = [f"model.path={checkpoint(family)}", f"model.lora.rank={lora}", "eval.holdout=1", "optim.lr=0.03"]
    run, job = train(*overrides), job_of(*overrides)
    (order,) = job.task.prepare(job)._held_out
    before, after = (Image.open(run.folder / f"rollouts/eval-00000{step}.png").tobytes() for step in (0, 3))
    assert before != after

    def assert_paints_it(pipeline):
        assert (piped(pipeline, order.request).flatten() - torch.tensor(list(after))).abs().max() < 0.51

    assert_paints_it(DiffusionPipeline.from_pretrained(run.folder / "model"))
    for flags in ([], ["--float32"]):  # A copy, and then over it from the checkpoint.
        assert main(["export", str(run.folder), str(tmp_path / "out"), *flags]) == 0
        assert_paints_it(DiffusionPipeline.from_pretrained(tmp_path / "out"))
    (tmp_path / "out/vae/config.json").write_text("mine")
    assert main(["export", str(run.folder), str(tmp_path / "out")]) == 2
    if lora:
        assert main(["export", str(run.folder), str(tmp_path / "adapter"), "--adapter"]) == 0
        pipeline = DiffusionPipeline.from_pretrained(checkpoint(family))
        pipeline.transformer = PeftModel.from_pretrained(pipeline.transformer, tmp_path / "adapter").merge_and_unload()
        assert_paints_it(pipeline)


@pytest.mark.parametrize("spare", [{}, {"unused.weight": torch.ones(2)}], ids=["whole", "with a spare tensor"])
def test_an_export_keeps_each_tensor_in_its_stored_precision(checkpoint, train, tmp_path, spare):
    file = "transformer/diffusion_pytorch_model.safetensors"
    base = shutil.copytree(checkpoint("krea2"), tmp_path / "base")
    stored = spare | {
        name: weight.bfloat16() if name.startswith("transformer_blocks") else weight.clone()
        for name, weight in load_file(base / file).items()
    }
    save_file(stored, base / file)
    run = train(f"model.path={base}", LORA, "model.dtype=bfloat16", "run.steps=1", "rollout.prompts_per_step=1")
    exported = load_file(run.folder / "model" / file)
    assert {name: weight.dtype for name, weight in exported.items()} == {n: w.dtype for n, w in stored.items()}
    assert torch.equal(exported["img_in.weight"], stored["img_in.weight"])


@pytest.mark.slow
def test_a_run_goes_on_with_staleness_turned_on(train):
    first = train(*NFT, "run.steps=1")
    expected = train(*NFT, "run.steps=2").series("reward/mean")
    later = train(
        *NFT, "run.steps=2", "rollout.staleness=1", "checkpoint.accept=[rollout.staleness]", folder=first.folder
    )
    assert later.series("reward/mean") == expected


@pytest.mark.parametrize(("recomputes", "tokens"), [(False, 512), (True, 1024)])
def test_a_micro_batch_is_sized_once_the_sampler_has_its_memory(job_of, monkeypatch, recomputes, tokens):
    job = job_of(f"backend.activation_checkpointing={recomputes}")
    trainer = job.task.prepare(job)
    with trainer.started():
        # Room for 768 tokens that are kept in both blocks, at a width of 32.
        monkeypatch.setattr("relax_core.modeling.placement.free_gpu_bytes", lambda: 768 * 64 * 32 * 2 / 0.35)
        job.on_gpu = True
        assert trainer._policy.budget == tokens


def test_eval_repeats_a_runs_last_evaluation_with_every_reward(settings, tmp_path, capsys):
    parts = [f"reward.parts.red.name={tmp_path}/reward.py:red", "reward.parts.compressibility.weight=2"]
    others = [setting for setting in settings if not setting.startswith("reward.name")]
    assert main(["train", *others, *parts, "estimator.name=gdpo", "eval.holdout=2", "eval.samples=2"]) == 0
    last = json.loads((tmp_path / "run/eval.jsonl").read_text().splitlines()[-1])
    assert last["reward/mean"] == pytest.approx(last["reward/red"] + 2 * last["reward/compressibility"])
    assert Image.open(tmp_path / "run/rollouts/eval-000003.png").size == (4 * 24, 16)
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--predictions", str(tmp_path / "rows.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["reward/mean"] == last["reward/mean"]
    assert (tmp_path / "rows.jsonl.png").read_bytes() == (tmp_path / "run/rollouts/eval-000003.png").read_bytes()


def test_images_whose_reward_fails_are_left_out_and_equal_rewards_skip_the_model(train, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "calls = []\ndef f(image):\n    calls.append(0)\n    return 1 // (len(calls) % 3) * 0"
    )
    (line,) = train(f"reward.name={tmp_path}/flaky.py:f", "run.steps=1").metrics
    assert line["reward/failed"] == 3 and line["grad_norm"] == 0 and "logprob_gap" not in line


def test_a_pipeline_trains_by_its_name_on_the_hub(checkpoint, train, tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub" / "models--acme--tiny", "0" * 40
    shutil.copytree(checkpoint(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run = train("model.path=acme/tiny", "run.steps=1", "eval.holdout=1")
    files = {str(path.relative_to(run.folder)) for path in run.folder.rglob("*.*")}
    assert {"model/vae/diffusion_pytorch_model.safetensors", "rollouts/eval-000001.png"} <= files
    # All of it would be kept on S3.
    assert set(runs.whole(list(filter(runs.RUN_FILE.fullmatch, files)))) == files - {".lock"}
