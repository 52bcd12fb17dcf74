"""Multi-token prediction against transformers' `MtpModel`, which is given one sample at a time, cut by hand."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from relax_megatron.testing import LR, TOLERANCE, WEIGHT_DECAY, Trainee, on_ranks, plain_inputs, uneven_groups
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.modeling_layers import MtpModel

from relax_core import UserError
from relax_core.cli import main
from relax_core.modeling.heads import LogProbHead
from relax_core.modeling.mtp import MTP_WEIGHTS, MtpLoss
from relax_core.samples import Sample
from relax_core.testing.tiny import tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
DEPTHS, WEIGHT = 3, 0.7
# The last ones are trained from their second token on, and some are shorter than the depths reach.
GROUPS = [
    *uneven_groups(),
    [Sample(np.arange(5, 5 + length, dtype=np.int32), np.arange(length) > 0) for length in (2, 3, 4, 9)],
]


def mtp_model(network, layers):
    config = network.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = layers, ["full_attention"] * layers
    return MtpModel(network, layers)


class PlainMtp:
    """One update of the sum of the model's own cross-entropy and the depths'."""

    def __init__(self, base, folder, groups, flags=(), loader=AutoModelForCausalLM):
        self.model, self.groups, self.flags = shutil.copytree(base, folder / "model"), groups, flags
        self.network = loader.from_pretrained(base, attn_implementation="eager").requires_grad_("alone" not in flags)
        torch.manual_seed(0)
        self.mtp = mtp_model(self.network, 1 if "repeat" in flags else DEPTHS)
        for weight in self.mtp.layers.parameters():
            weight.data.normal_(weight.dim() == 1, 0.2)
        save_file(self.mtp.layers.state_dict(prefix="layers."), self.model / MTP_WEIGHTS)

        losses = [self._losses(sample) for group in groups for sample in group]
        own, *depths = (torch.cat(depth) for depth in zip(*losses, strict=True))
        (own.sum() + WEIGHT * sum(depth.sum() for depth in depths) / DEPTHS).backward()
        self.means = {f"mtp/loss_{number}": depth.mean().item() for number, depth in enumerate(depths, 1)}
        named = [*self.network.named_parameters(), *self.mtp.layers.named_parameters("mtp.layers")]
        self.weights = {name: weight for name, weight in named if weight.requires_grad}
        self.norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0).item()
        torch.optim.AdamW(self.weights.values(), lr=LR, weight_decay=WEIGHT_DECAY).step()

    def _losses(self, sample):
        inputs, decoder, seen = plain_inputs(sample), self.network.get_decoder(), {}
        with ExitStack() as hooks:
            for module in (decoder.layers[0], decoder.rotary_emb, decoder.norm):

                def keep(module, args, kwargs, output):
                    seen[module] = (*args, *kwargs.values(), output)

                hooks.enter_context(module.register_forward_hook(keep, with_kwargs=True))
            logits = self.network(**inputs).logits
        embedded, positions, hidden = seen[decoder.layers[0]][0], seen[decoder.rotary_emb][1], seen[decoder.norm][-1]
        embedded, hidden, head = (
            x.detach() if f"detach_{name}" in self.flags else x
            for name, x in {"embedding": embedded, "backbone": hidden, "head": self.network.lm_head.weight}.items()
        )
        ids, trained = inputs["input_ids"][0], torch.from_numpy(sample.trained)
        losses = [F.cross_entropy(logits[0, :-1], ids[1:], reduction="none")[trained[1:]]]
        for d in range(1, DEPTHS + 1):
            if len(ids) < d + 2:
                losses.append(torch.zeros(0))
                continue
            # Position t reads token t + d, and predicts token t + d + 1.
            layer = 0 if "repeat" in self.flags else d - 1
            hidden = self.mtp.forward_layer(layer, hidden[:, :-1], positions[..., d:], None, None, embedded[:, d:])
            losses.append(F.cross_entropy(hidden[0, :-1] @ head.T, ids[d + 1 :], reduction="none")[trained[d + 1 :]])
        return losses

    def check(self, *overrides):
        settings = [f"model.mtp.{one}" for one in (f"depths={DEPTHS}", f"weight={WEIGHT}")]
        settings += [f"model.mtp.{flag}=true" for flag in self.flags]
        groups = [[Sample(s.ids, s.trained, media=s.media) for s in group] for group in self.groups]
        trainee = Trainee(self.model, *settings, *overrides, head=LogProbHead(None), groups=groups)
        loss = MtpLoss(trainee.job.config.model.mtp)
        norm = trainee.update(lambda outputs, batch: loss(outputs, batch) - (outputs["logp"] * batch.mask).sum())
        assert loss.means(trainee.job.ranks) == pytest.approx(self.means, abs=TOLERANCE)
        assert norm == pytest.approx(self.norm, rel=TOLERANCE)
        state = trainee.state()
        assert {name for name in state if name.startswith("weights/")} == {f"weights/{name}" for name in self.weights}
        for name, weight in self.weights.items():
            assert (state[f"exp_avg/{name}"] / 0.1 - weight.grad).norm() <= TOLERANCE * weight.grad.norm(), name
            torch.testing.assert_close(state[f"weights/{name}"], weight, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("kind", "flags", "ranks", "settings"),
    [
        pytest.param("qwen3", "", 1, "", marks=pytest.mark.gpu),
        ("qwen3", "detach_embedding", 1, ""),
        ("qwen3", "detach_backbone repeat", 1, "activation_checkpointing=true"),
        ("llama", "detach_head", 2, "tp=2"),
        ("qwen3_moe", "", 4, "tp=2 cp=2 ep=2 micro_batch_tokens=999"),
        ("llama", "repeat", 4, "pp=2 interleave=2 cp=2"),
        ("llama", "alone", 3, "pp=3"),
        pytest.param("qwen3_moe", "alone repeat", 4, "ep=2 pp=2", marks=pytest.mark.long),
        pytest.param("qwen3_moe", "", 8, "tp=2 cp=2 pp=2 ep=2", marks=pytest.mark.long),
    ],
)
def test_a_layout_trains_the_depths_like_transformers(tiny, tmp_path, kind, flags, ranks, settings):
    plain = PlainMtp(tiny(kind), tmp_path, GROUPS, flags.split())
    on_ranks(ranks, plain.check, *(f"backend.{one}" for one in ["micro_batch_tokens=64", *settings.split()]))


@pytest.mark.parametrize(("ranks", "tp"), [(4, 1), pytest.param(8, 2, marks=pytest.mark.long)])
def test_the_depths_read_images_under_context_and_pipeline_parallelism(vl, pictured, tmp_path, ranks, tp):
    plain = PlainMtp(vl, tmp_path, pictured, loader=AutoModelForMultimodalLM)
    on_ranks(ranks, plain.check, "bridge.train_towers=true", "backend.cp=2", "backend.pp=2", f"backend.tp={tp}")


def test_new_layers_start_from_the_last_and_are_read_back_as_written(tiny, tmp_path):
    base = tiny("qwen3_moe")

    def run():
        trainee = Trainee(base, "model.mtp.depths=2", "backend.tp=2", "backend.ep=2", "model.lora.rank=2")
        assert not any("mtp" in name for name in trainee.weights())
        trainee.backend.export(tmp_path)

    on_ranks(2, run)
    network = AutoModelForCausalLM.from_pretrained(base)
    mtp = mtp_model(network, 2)
    report = mtp.load_state_dict(load_file(tmp_path / MTP_WEIGHTS), strict=False)
    assert (sorted(report.missing_keys), report.unexpected_keys) == (["embed_tokens.weight", "shared_head.weight"], [])
    for layer in mtp.layers:
        torch.testing.assert_close(layer.mtp_block.state_dict(), network.model.layers[-1].state_dict(), atol=0, rtol=0)


def test_what_cannot_run_is_refused(tiny, tmp_path):
    def check(*settings):
        return tiny_job(model, ["backend.name=megatron", "model.mtp.depths=2", *settings]).backend

    model = PlainMtp(tiny(), tmp_path, GROUPS[-1:], ["repeat"]).model
    with pytest.raises(UserError, match=r"has no layers\.1\.enorm"):
        check()
    with pytest.raises(UserError, match=r"model\.lora\.rank cannot be set"):
        check("model.mtp.alone=true", "model.lora.rank=2")
    (model / MTP_WEIGHTS).write_text("cut short")
    with pytest.raises(UserError, match="does not load"):
        check()


def relax(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_trains_the_depths_alone_resumes_and_exports_them(tiny, settings_of, tmp_path):
    settings = [*settings_of("sft", tiny()), "task.name=sft", "backend.name=megatron", "task.batch_size=8"]
    settings += ["model.mtp.depths=2", "model.mtp.alone=true", "eval.holdout=3", "optim.lr=0.01", "checkpoint.every=2"]
    whole, broken, out = (tmp_path / name for name in ("whole", "broken", "out"))

    def run():
        for folder, steps in ((whole, 4), (broken, 2), (broken, 4)):
            relax("train", *settings, f"run.dir={folder}", f"run.steps={steps}")
        relax("export", broken, out, "--float32")

    on_ranks(1, run)
    assert {"mtp/loss_1", "mtp/loss_2"} < lines(whole / "metrics.jsonl")[0].keys()
    before, after = lines(whole / "eval.jsonl")
    assert after["loss"] == before["loss"]
    assert all(after[name] < before[name] - 0.1 for name in ("mtp/loss_1", "mtp/loss_2"))
    for folder in (broken / "model", out):
        assert (folder / MTP_WEIGHTS).read_bytes() == (whole / "model" / MTP_WEIGHTS).read_bytes()
        assert (folder / "model.safetensors").read_bytes() == (tiny() / "model.safetensors").read_bytes()


def test_in_rl_the_depths_learn_from_replies_that_have_no_advantage(tiny, settings_of, tmp_path):
    settings = [*settings_of("rl", tiny("qwen3_moe")), "backend.name=megatron", "model.mtp.depths=1", "run.steps=1"]
    (tmp_path / "odd.py").write_text("def share():\n    return 1\n")
    on_ranks(1, relax, "train", *settings, f"run.dir={tmp_path}/run")
    (metrics,) = lines(tmp_path / "run" / "metrics.jsonl")
    assert metrics["loss"] == 0 and metrics["logprob_gap"] < TOLERANCE
    assert metrics["mtp/loss_1"] > 1 and metrics["grad_norm"] > 0


@pytest.mark.parametrize(
    ("task", "backend", "message"),
    [("dpo", "megatron", "is for the tasks sft and rl, not for dpo"), ("sft", "fsdp", "needs backend.name=megatron")],
)
def test_check_refuses_a_task_or_backend_that_would_ignore_it(tiny, settings_of, capsys, task, backend, message):
    pytest.importorskip(f"relax_{backend}")
    settings = [*settings_of(task, tiny()), f"task.name={task}", f"backend.name={backend}", "model.mtp.depths=1"]
    assert main(["check", *settings]) == 2
    assert message in capsys.readouterr().err
