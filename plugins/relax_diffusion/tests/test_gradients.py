"""A whole step's gradient, against one image and one step at a time through diffusers' own forward pass."""

import pytest
import torch
from diffusers import DiffusionPipeline
from relax_diffusion.flow import TRANSITIONS, nft_terms
from relax_diffusion.rollout import PROBE
from relax_diffusion.sampler import Sampler

GUIDANCE = 2.5


def plain_velocity(pipeline, request, x, sigma):
    def under(prompt):
        with torch.no_grad():
            text, mask = pipeline.encode_prompt(prompt, max_sequence_length=40)
        if is_krea:
            positions = pipeline.prepare_position_ids(text.shape[1], *request.grid, x.device)
            return pipeline.transformer(x, text, sigma[None], positions, mask).sample
        return pipeline.transformer(x, text, mask, sigma[None], [[(1, *request.grid)]]).sample

    is_krea = type(pipeline).__name__ == "Krea2Pipeline"
    positive, negative = under(request.prompt), under(request.negative_prompt)
    guided = negative + GUIDANCE * (positive - negative)
    return guided if is_krea else guided * positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)


def flow_grpo_terms(pipeline, request, rollout, member, advantage):
    for place, step in enumerate(range(request.window_start, request.window_stop)):
        x, x_next = rollout.latents[member, place : place + 2, None]
        transition = TRANSITIONS[request.transition](rollout.sigmas, step, request.noise_level)
        logp = transition.logp(transition.mean(x, plain_velocity(pipeline, request, x, rollout.sigmas[step])), x_next)
        ratio = (logp - rollout.logp[member, place]).exp()
        assert abs(ratio.item() - 1) < 1e-5
        yield -advantage * ratio


def nft_plain_terms(pipeline, request, rollout, member, advantage):
    data = rollout.latents[member]
    for probe, step in enumerate(request.probe_steps(member)):
        sigma = rollout.sigmas[step]
        x = (1 - sigma) * data + sigma * request.noise(16, PROBE, member, probe)
        velocity = plain_velocity(pipeline, request, x, sigma)
        yield nft_terms(x, data, sigma, velocity, velocity.detach(), advantage, beta=1.0, adv_clip=5.0)


@pytest.mark.parametrize(
    ("family", "overrides", "plain_terms"),
    [
        ("qwen_image", [], flow_grpo_terms),
        ("qwen_image", ["task.window=4", "task.window_within=4", "task.same_latent=false"], flow_grpo_terms),
        ("krea2", ["task.transition=cps", "task.window=3", "backend.micro_batch_tokens=1"], flow_grpo_terms),
        ("krea2", ["task.name=nft", "task.trained_steps=2", "backend.activation_checkpointing=true"], nft_plain_terms),
    ],
)
def test_a_step_has_the_plain_gradient(checkpoint, job_of, family, overrides, plain_terms):
    common = ["rollout.prompts_per_step=2", "optim.beta1=0", "optim.max_grad_norm=1e9", f"task.guidance={GUIDANCE}"]
    job = job_of(f"model.path={checkpoint(family)}", *common, *overrides)
    trainer = job.task.prepare(job)
    with trainer.started():
        report = trainer.step(1)
        state = trainer.state().tensors["model"]

    pipeline, sampler, terms = DiffusionPipeline.from_pretrained(checkpoint(family)), Sampler(job), []
    orders = job.task.training_orders(job, (2, 3), list(enumerate(trainer._order.at(range(2)))))
    for order, record in zip(orders, report.records, strict=True):
        rewards = torch.tensor([reply["reward"] for reply in record["replies"]], dtype=torch.float64)
        rollout, advantages = sampler.sample(order.request), (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for member, advantage in enumerate(advantages.float()):
            terms += plain_terms(pipeline, order.request, rollout, member, advantage)
    torch.cat(terms).mean().backward()
    used = {name: weight.grad for name, weight in pipeline.transformer.named_parameters() if weight.grad is not None}
    expected = torch.cat([gradient.flatten() for gradient in used.values()])
    found = torch.cat([state[f"exp_avg/{name}"].flatten() for name in used])
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert report.metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-3)


@pytest.mark.long
@pytest.mark.gpu
def test_a_compiled_step_is_the_plain_one(job_of, monkeypatch):
    monkeypatch.setattr("relax_core.modeling.cpu_linear.IS_FASTER", False)  # A run compiles only on GPU.

    def step(compiles):
        job = job_of(
            "task.guidance=2", "model.lora.rank=4", "engine.offload=true", "backend.activation_checkpointing=true"
        )
        job.compiles = compiles
        trainer = job.task.prepare(job)
        with trainer.started():
            return trainer.step(1).metrics

    plain, fast = step(False), step(True)
    assert fast["logprob_gap"] < 1e-5
    for name in ("reward/mean", "reward/std", "grad_norm"):
        assert fast[name] == pytest.approx(plain[name], rel=0.02)
