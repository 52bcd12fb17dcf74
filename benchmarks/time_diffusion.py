"""Time a whole FlowGRPO step of Qwen-Image, with fewer blocks, in Relax and in a plain diffusers and peft loop.

python time_diffusion.py DIR relax|plain [--blocks 8] [--heads 24] [--pixels 512] [--steps 5] [key=value ...]

The first call writes random weights to DIR. Both trainers take one GPU's share of the plugin's recipe, with the same
prompts, windows and JPEG reward, and print a line of JSON. The text encoder is tiny. At 24 heads the rest has its real
width. `window_start` is the mean over the timed groups: the later, the more steps a group shares.
"""

import argparse
import io
import json
import time
from pathlib import Path
from statistics import fmean

import torch
from diffusers import AutoencoderKLQwenImage, QwenImagePipeline
from peft import LoraConfig
from relax_diffusion.flow import TRANSITIONS, clipped_terms
from relax_diffusion.testing import tiny_parts
from relax_qwen_image.testing import tiny_pipeline

from relax_core.config_parser import load_config
from relax_core.data.prompts import PromptRows
from relax_core.job import Job
from relax_core.modeling.cpu_linear import speed_up_linear_layers

RECIPE = Path(__file__).parents[1] / "plugins/relax_qwen_image/recipes/flow-grpo.yaml"
PROMPTS = [f"a {thing} on a table" for thing in ("blue teapot", "cat", "bowl of ripe pears", "small brass lamp")]
PLAIN_BATCH = 8


def write_model(folder, blocks, heads):
    parts = tiny_parts() | {"vae": AutoencoderKLQwenImage(base_dim=4 * heads)}
    shape = {"in_channels": 64, "out_channels": 16, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    pipeline = tiny_pipeline(parts, num_layers=blocks, num_attention_heads=heads, **shape)
    pipeline.to(dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))


def relax_steps(job):
    trainer = job.task.prepare(job)
    with trainer.started():
        for step in range(1, job.config.steps + 1):
            yield trainer.step(step).metrics["logprob_gap"]


class Plain:
    """Batched, with no padding or mask, and with the sampler's log-probs as the old ones, all of which favours it."""

    def __init__(self, job):
        self.job, self.task, self.grid, lora = job, job.task, job.task.grid(job), job.config.model.lora
        self.pipeline = QwenImagePipeline.from_pretrained(job.model_path, dtype=job.dtype).to(job.device)
        self.network = self.pipeline.transformer.requires_grad_(False)
        self.network.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.scaled_alpha, target_modules=lora.targets))
        if job.backend.activation_checkpointing:
            self.network.enable_gradient_checkpointing()
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, job.config.optim.lr, fused=True)
        if not job.on_gpu:
            speed_up_linear_layers(self.network)  # As Relax does, so that the CPU's libraries decide nothing.
        self.sigmas = job.bridge.sigmas(self.pipeline, self.task.steps, self.grid[0] * self.grid[1]).to(job.device)

    def transition(self, step):
        return TRANSITIONS[self.task.transition](self.sigmas, step, self.task.noise_level)

    def velocity(self, x, step, texts):
        x, time, shapes = x.to(self.job.dtype), self.sigmas[step].expand(len(x)), [[(1, *self.grid)]]
        positive, negative = (
            self.network(x, t.expand(len(x), -1, -1), None, time, shapes).sample.float() for t in texts
        )
        guided = negative + self.task.guidance * (positive - negative)
        return guided * positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)

    @torch.no_grad()
    def sample(self, request):
        pipeline, moves = self.pipeline, []
        texts = [pipeline.encode_prompt(prompt)[0] for prompt in (request.prompt, request.negative_prompt)]
        x = torch.randn(1 if request.same_latent else request.images, self.grid[0] * self.grid[1], 64)
        x = x.to(self.job.device).expand(request.images, -1, -1)
        for step in range(request.steps):
            velocity = self.velocity(x, step, texts)
            if request.window_start <= step < request.window_stop:
                mean = self.transition(step).mean(x, velocity)
                x_next = self.transition(step).sample(mean, torch.randn_like(x))
                moves.append((step, x, x_next, self.transition(step).logp(mean, x_next)))
                x = x_next
            else:
                x = x + (self.sigmas[step + 1] - self.sigmas[step]) * velocity
        planes = pipeline._unpack_latents(x, self.task.height, self.task.width, pipeline.vae_scale_factor)
        mean, std = (x.new_tensor(pipeline.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
        parts = (planes * std + mean).to(self.job.dtype).split(PLAIN_BATCH)
        pixels, rewards = torch.cat([pipeline.vae.decode(part).sample[:, :, 0] for part in parts]), []
        for image in pipeline.image_processor.postprocess(pixels):
            image.save(jpeg := io.BytesIO(), "JPEG", quality=95)
            rewards.append(-jpeg.tell())
        return texts, moves, x.new_tensor(rewards)

    def step(self, requests):
        groups, count = [self.sample(request) for request in requests], self.job.config.optim.minibatches
        std = torch.cat([rewards for *_, rewards in groups]).std()
        gaps = [self.update(groups[index::count], std) for index in range(count)]
        return gaps[0]  # Later ones also have the earlier updates in them.

    def update(self, groups, std):
        gaps = []
        for texts, moves, rewards in groups:
            advantages = (rewards - rewards.mean()) / (std + 1e-6)
            for step, *rows in moves:
                batches = (values.split(PLAIN_BATCH) for values in (*rows, advantages))
                for x, x_next, old_logp, advantage in zip(*batches, strict=True):
                    transition = self.transition(step)
                    logp = transition.logp(transition.mean(x, self.velocity(x, step, texts)), x_next)
                    terms = clipped_terms(logp, old_logp, advantage, clip=self.task.clip, adv_clip=self.task.adv_clip)
                    (terms.sum() / (len(groups) * len(moves) * len(rewards))).backward()
                    gaps.append((logp.detach() - old_logp).abs())
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.cat(gaps).mean().item()


def plain_steps(job):
    plain, rows, count = Plain(job), PromptRows.read(job.config).all(), job.config.rollout.prompts_per_step
    for first in range(0, job.config.steps * count, count):
        visits = [(visit, rows[visit % len(rows)]) for visit in range(first, first + count)]
        yield plain.step([order.request for order in job.task.training_orders(job, plain.grid, visits)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("trainer", choices=("relax", "plain"))
    for name, default in {"blocks": 8, "heads": 24, "pixels": 512, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, overrides = parser.parse_known_args()
    folder = arguments.folder / f"{arguments.blocks}x{arguments.heads}"
    if not (folder / "prompts.txt").exists():
        write_model(folder, arguments.blocks, arguments.heads)
    settings = {
        "model.path": folder, "data.path": folder / "prompts.txt", "data.order": "file", "eval.holdout": 0,
        "task.height": arguments.pixels, "task.width": arguments.pixels, "reward.name": "compressibility",
        "rollout.prompts_per_step": 4, "run.ranks": 1, "run.steps": arguments.steps + 1,
    }  # fmt: skip
    job = Job(load_config(RECIPE, [*(f"{key}={value}" for key, value in settings.items()), *overrides]))
    times, gaps = [], []
    for gap in {"relax": relax_steps, "plain": plain_steps}[arguments.trainer](job):
        if job.on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter(), time.process_time()))
        gaps.append(gap)
    # The first step is the warm-up.
    seconds, cpu_seconds = (last - first for first, last in zip(times[0], times[-1], strict=True))
    images = arguments.steps * job.config.rollout.prompts_per_step * job.config.rollout.group_size
    figures = {"images_per_s": images / seconds, "images_per_cpu_s": images / cpu_seconds, "logprob_gap": max(gaps)}
    count, row = job.config.rollout.prompts_per_step, PromptRows.read(job.config).all()[0]
    visits = [(visit, row) for visit in range(count, job.config.steps * count)]
    orders = job.task.training_orders(job, job.task.grid(job), visits)
    figures["window_start"] = fmean(order.request.window_start for order in orders)
    if job.on_gpu:
        figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"trainer": arguments.trainer} | {name: float(f"{value:.4g}") for name, value in figures.items()}))


if __name__ == "__main__":
    main()
