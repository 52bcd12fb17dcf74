from dataclasses import replace

import pytest
import torch
from diffusers import DiffusionPipeline
from relax_diffusion import sampler as sampling
from relax_diffusion.rollout import ImageRequest
from relax_diffusion.sampler import Sampler

from relax_core import RunError

PLAIN = ImageRequest("a red sign", images=3, seed=5, grid=(2, 3), steps=5, negative_prompt="blurred, dull and grey")
NOISY = replace(PLAIN, guidance=2.0, same_latent=True, window_start=1, window_stop=3, noise_level=0.7)


@pytest.fixture
def sampler(job_of):
    return Sampler(job_of())


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_without_noise_the_image_is_the_pipelines(checkpoint, family, job_of, piped, guidance):
    request = replace(PLAIN, guidance=guidance)
    images = Sampler(job_of(f"model.path={checkpoint(family)}"), offload=guidance > 1).sample(request).images
    expected = piped(DiffusionPipeline.from_pretrained(checkpoint(family)), request)
    assert (images - expected).abs().max() < 0.501  # the rounding to bytes
    assert (expected[0] - expected[1]).abs().max() > 10


@pytest.mark.parametrize("transition", ["sde", "cps"])
def test_a_noisy_step_with_hardly_any_noise_is_eulers(sampler, transition):
    faint = replace(PLAIN, window_stop=4, transition=transition, noise_level=1e-6)
    assert (sampler.sample(faint).images.int() - sampler.sample(PLAIN).images).abs().max() <= 1


def test_a_group_shares_its_early_steps_and_an_image_ignores_its_neighbours(sampler, monkeypatch):
    rows, velocity = [], sampler._model.velocity
    monkeypatch.setattr(sampler._model, "velocity", lambda x, *rest: rows.append(len(x)) or velocity(x, *rest))
    group = sampler.sample(NOISY)
    assert rows == [1, 1, 3, 3, 3]
    assert group.valid.tolist() == [False, True, True, False, False] and len(group.sigmas) == 6
    assert not torch.allclose(group.latents[0, 1], group.latents[1, 1])
    torch.testing.assert_close(sampler.sample(replace(NOISY, images=1)).latents[0], group.latents[0])
    monkeypatch.setattr(sampling, "CPU_TOKENS", 1)
    torch.testing.assert_close(sampler.sample(NOISY).latents, group.latents)
    assert sampler._encoded.cache_info().misses == 2


def test_a_bad_trajectory_is_refused(sampler):
    good = sampler.sample(NOISY)
    good.check(NOISY, 0)
    faults = {
        "sigmas do not start": {"sigmas": good.sigmas[:-1]},
        "do not fall": {"sigmas": good.sigmas.flip(0)},
        "latents do not start": {"latents": good.latents[:, :-1]},
        "noisy steps": {"valid": good.valid.roll(1)},
        "float32": {"latents": good.latents.bfloat16()},
        "not finite": {"logp": good.logp * torch.nan},
        "version 7": {"version": torch.tensor(7)},
    }
    for words, change in faults.items():
        with pytest.raises(RunError, match=words):
            replace(good, **change).check(NOISY, 0)


def test_an_unknown_or_missing_weight_is_named(job_of):
    job = job_of()
    engine, weights = job.task.engines(job).start(job), dict(job.load_model().network.named_parameters())
    with pytest.raises(RunError, match="no weight extra"):
        engine.load_weights([*weights.items(), ("extra", torch.ones(1))], 1)
    del weights["img_in.bias"]
    with pytest.raises(RunError, match=r"no img_in\.bias"):
        engine.load_weights(weights.items(), 1)
    engine.close()


@pytest.mark.long
@pytest.mark.gpu
def test_compiled_blocks_give_the_same_velocity_and_gradient_for_any_prompt_length(checkpoint, family, job_of):
    from relax_core.modeling.compiling import compile_blocks

    job = job_of(f"model.path={checkpoint(family)}")
    plain, fast = (job.load_model().to(job.device) for _ in range(2))
    compile_blocks(fast)
    for stance, rows, lengths in [("default", 3, (7, 4)), ("fail_on_recompile", 5, (13, 5))]:
        x, sigma = torch.randn(rows, 6, 16, device=job.device), torch.rand(rows, device=job.device)
        texts = [torch.randn(length, *plain.text_shape, device=job.device) for length in lengths]
        with torch.compiler.set_stance(stance):
            velocities = [model.velocity(x, sigma, texts, (2, 3), 2.0) for model in (plain, fast)]
        weights = [model.network.img_in.weight for model in (plain, fast)]
        gradients = torch.autograd.grad([(velocity * x).sum() for velocity in velocities], weights)
        torch.testing.assert_close(*velocities, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
