"""Whole runs through the command line, on each backend that is installed."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer, Gemma4AudioConfig, Gemma4Config, Gemma4ForConditionalGeneration

from relax_core.cli import main
from relax_core.modeling.heads import LogProbHead
from relax_core.testing.routing import routed_groups
from relax_core.testing.tiny import tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gemma4")]
STEPS, LR = 40, 1e-3
PAIRS = [(f"What is {a} times {a + 3}, please?", f"That makes {a * (a + 3)}.") for a in range(8)]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def relax(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def apart(backend, function, *arguments):
    """On a CPU, Megatron redirects torch.cuda for its whole process."""
    if backend == "megatron":
        pytest.importorskip("relax_megatron.testing").on_ranks(1, function, *arguments)
    else:
        function(*arguments)


@pytest.fixture
def train(tmp_path):
    """Gives the run's metrics. Its export is in tmp_path/run/model."""

    def run(model, rows, layout, *overrides):
        backend, ranks, *sizes = layout.split()
        pytest.importorskip(f"relax_{backend}")
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"backend.{size}" for size in (f"name={backend}", *sizes)] + [f"run.ranks={ranks}"] * (ranks != "1")
        paths = [f"model.path={model}", f"data.path={tmp_path}/rows.jsonl", f"run.dir={tmp_path}/run"]
        arguments = ["train", *paths, *settings, "model.compile=false", f"optim.lr={LR}", *overrides]
        apart(backend, relax, *arguments) if ranks == "1" else relax(*arguments)
        return [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]

    return run


def chats():
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]


def shards(folder):
    return {file.name: load_file(file) for file in folder.glob("*.safetensors")}


def changed_in_export(base, export):
    """Also checks that it has the base's files and tensors, and that transformers finds each of its weights."""
    _, report = Gemma4ForConditionalGeneration.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())
    before, after = shards(base), shards(export)
    assert len(before) > 1
    assert {file: set(held) for file, held in before.items()} == {file: set(held) for file, held in after.items()}
    return {
        name
        for file, tensors in before.items()
        for name, tensor in tensors.items()
        if not torch.equal(tensor.flatten().view(torch.uint8), after[file][name].flatten().view(torch.uint8))
    }


@cache
def plain_training(folder):
    """transformers and torch's AdamW on two padded rows a step, which are framed and masked here."""
    network, tokenizer = (kind.from_pretrained(folder) for kind in (Gemma4ForConditionalGeneration, AutoTokenizer))
    optimizer, losses = torch.optim.AdamW(network.parameters(), LR, weight_decay=0), []
    for step in range(STEPS):
        pairs = PAIRS[2 * step % len(PAIRS) :][:2]
        prompts = [f"<bos><|turn>user\n{question}<turn|>\n<|turn>model\n" for question, _ in pairs]
        texts = [f"{prompt}{answer}<turn|>\n" for prompt, (_, answer) in zip(prompts, pairs, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt in zip(labels, prompts, strict=True):
            row[: len(tokenizer.encode(prompt))] = -100
        (loss := network(batch.input_ids, labels=labels, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, network


@pytest.mark.parametrize(
    ("form", "layout"),
    [
        ("moe", "fsdp 1"),
        ("moe", "megatron 1"),
        long("dense", "fsdp 1"),
        long("dense", "megatron 2 tp=2"),
        long("moe", "fsdp 2"),
        long("moe", "megatron 4 pp=2 ep=2"),
        long("small", "fsdp 2 activation_checkpointing=true"),
    ],
)
def test_forty_steps_follow_transformers_and_the_export_loads(gemma, train, tmp_path, form, layout):
    base, export = gemma(form), tmp_path / "run" / "model"
    settings = ["task.name=sft", "task.batch_size=2", "data.order=file", "model.dtype=float32", f"run.steps={STEPS}"]
    losses, (expected, network) = [row["loss"] for row in train(base, chats(), layout, *settings)], plain_training(base)
    print(f"largest difference {np.abs(np.subtract(losses, expected)).max():.1e}; {losses[0]:.2f} to {losses[-1]:.2f}")
    np.testing.assert_allclose(losses, expected, atol=1e-4, rtol=0)
    assert losses[-1] < losses[0] - 1
    assert changed_in_export(base, export) == {name for name, _ in network.named_parameters() if "language" in name}
    exported = Gemma4ForConditionalGeneration.from_pretrained(export)
    torch.testing.assert_close(exported.state_dict(), network.state_dict(), atol=1e-3, rtol=0)


def test_adapters_leave_the_rest_of_a_bfloat16_checkpoint_as_it_is(gemma, train, tmp_path, backend):
    base, run = gemma("moe", dtype=torch.bfloat16), tmp_path / "run"
    train(base, chats(), f"{backend} 1", "task.name=sft", "model.dtype=bfloat16", "model.lora.rank=4", "optim.lr=0.01")
    projections = {name for held in shards(base).values() for name in held if name.endswith("_proj.weight")}
    assert changed_in_export(base, run / "model") == {name for name in projections if "language" in name}

    (run / "model").rename(tmp_path / "finished")
    apart(backend, relax, "export", run, tmp_path / "again")
    assert not changed_in_export(tmp_path / "finished", tmp_path / "again")


def test_the_export_keeps_an_audio_tower_and_the_keys_that_no_layer_reads(gemma, train, tmp_path):
    """The released E2B and E4B have both."""
    config, base = Gemma4Config.from_pretrained(gemma("small")), tmp_path / "base"
    config.audio_config = Gemma4AudioConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    network, unread = Gemma4ForConditionalGeneration(config), "model.language_model.layers.3.self_attn.k_norm.weight"
    network.save_pretrained(base, state_dict=network.state_dict() | {unread: torch.rand(16)}, max_shard_size="100KB")
    AutoTokenizer.from_pretrained(gemma("small")).save_pretrained(base)
    assert any(unread in held for held in shards(base).values())
    train(base, chats(), "fsdp 1", "task.name=sft", "model.dtype=float32")
    changed = changed_in_export(base, tmp_path / "run" / "model")
    assert changed == {name for name, _ in network.named_parameters() if "language" in name}


@pytest.mark.parametrize(("towers", "layout"), [(False, "fsdp 1"), long(True, "fsdp 1"), long(True, "fsdp 2")])
def test_images_are_learned_from(gemma, train, tmp_path, towers, layout):
    """Only the image tells the first two answers apart. Of two ranks, one at times has text alone."""
    rows = [{"prompt": "Is there no image?", "completion": "N", "images": []}]
    for colour in ("red", "blue"):
        Image.new("RGB", (200, 2), colour).save(path := tmp_path / f"{colour}.png")
        rows.insert(0, {"prompt": "<image>Colour?", "completion": colour[0], "images": [str(path)]})
    settings = ["task.name=sft", "task.batch_size=2", "run.steps=6", f"bridge.train_towers={towers}"]
    metrics = train(gemma(), rows, layout, *settings, "data.order=file", "model.dtype=float32")
    assert metrics[0]["tokens/total"] > 2 * 70
    assert metrics[4]["loss"] < metrics[0]["loss"] - 0.2
    assert any("vision" in name for name in changed_in_export(gemma(), tmp_path / "run" / "model")) == towers


@pytest.mark.parametrize(
    ("form", "layout", "lora"),
    [
        ("moe", "fsdp 1", "rank=0"),
        ("moe", "megatron 1", "rank=2 targets=[k_proj,experts]"),
        long("dense", "fsdp 2", "rank=2"),
        long("moe", "megatron 2 ep=2", "rank=0"),
    ],
)
def test_the_sampler_follows_the_trainer_in_grpo(gemma, train, tmp_path, form, layout, lora):
    (tmp_path / "odd.py").write_text("def share(response_ids):\n    return sum(i % 2 for i in response_ids) / 12\n")
    settings = ["rollout.prompts_per_step=2", "rollout.group_size=4", "rollout.max_tokens=12", "run.steps=3"]
    settings += [f"reward.name={tmp_path}/odd.py:share", "reward.workers=1", "model.dtype=float32", "optim.lr=0.01"]
    settings += [f"model.lora.{setting}" for setting in lora.split()]
    metrics = train(gemma(form), [{"prompt": question} for question, _ in PAIRS], layout, *settings)
    assert min(row["grad_norm"] for row in metrics) > 0
    assert max(row["logprob_gap"] for row in metrics) < 1e-4


def test_tokens_go_through_the_experts_that_the_sampler_chose(gemma, backend):
    def sent_to(given, router, _, output):
        weights = output[0].gather(1, given)
        return output[0], weights / weights.sum(-1, keepdim=True) * router.per_expert_scale[given], given

    def plain_logprobs(sample):
        network, ids = Gemma4ForConditionalGeneration.from_pretrained(folder), torch.from_numpy(sample.ids).long()
        for layer, given in zip(network.model.language_model.layers, sample.experts.swapaxes(0, 1), strict=True):
            layer.router.register_forward_hook(partial(sent_to, torch.tensor(given).long()))
        logprobs = network(ids[None, :-1]).logits[0].log_softmax(-1)
        return logprobs.gather(1, ids[1:, None])[sample.trained[1:], 0].detach()

    def run():
        job = tiny_job(folder, [f"backend.name={backend}"])
        job.replays_routing, group = True, routed_groups(job.model.experts)[-1][:2]
        logprobs = job.backend.start(job, LogProbHead(None)).predict([group], "logp")
        for sample, got in zip(group, logprobs, strict=True):
            np.testing.assert_allclose(got, plain_logprobs(sample), atol=1e-4, rtol=0)

    folder = gemma("moe")
    apart(backend, run)
