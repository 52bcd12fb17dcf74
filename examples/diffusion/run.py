"""Pre-trains a small image model on painted signs, then teaches it by RL to paint the word that is asked for.

python examples/diffusion/run.py qwen_image|krea2 [FOLDER] [key=value ...]
"""

import importlib
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from relax_diffusion.flow import noised
from relax_diffusion.model import PATCH
from relax_diffusion.testing import tiny_parts
from relax_diffusion.vae import for_still_images

from relax_core.cli import main
from relax_core.config_parser import build
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.registry import Registry

WORDS = ("CAT", "DOG", "SUN", "BOX", "KEY", "JAM")
COLOURS = ("black", "red", "blue", "green", "purple", "brown")
HEIGHT, WIDTH, GRID = 24, 48, (3, 6)
SIGNS = list(itertools.product(COLOURS, WORDS))
HELD_OUT = list(zip(COLOURS, WORDS, strict=True))
# The rest of the pre-training pictures show a random word, which leaves RL something to correct.
FAITHFUL_SHARE = 0.3
VAE_STEPS, TRANSFORMER_STEPS = 400, 1200
SHAPE = {"num_layers": 2, "num_attention_heads": 4}


def prompt(colour, word):
    return f'{colour} "{word}"'


def painted(colour, word):
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    font = ImageFont.load_default(19)
    ImageDraw.Draw(image).text((WIDTH / 2, HEIGHT / 2), word, colour, font, "mm", stroke_width=0.5)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[:, None] / 127.5 - 1


def fit(name, module, steps, lr, loss_of_batch):
    optimizer = torch.optim.AdamW(module.parameters(), lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, steps + 1):
        (loss := loss_of_batch()).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"pre-training the {name}: step {step}/{steps}  loss {loss.item():.4f}", flush=True)


def train_vae(vae):
    """Returns the tokens of each sign."""
    pictures = torch.stack([painted(*sign) for sign in SIGNS])

    def loss():
        batch = pictures[torch.randint(len(pictures), (4,))]
        latents = vae.encode(batch).latent_dist.mean
        # With noise, so that the decoder forgives the transformer's errors.
        decoded = vae.decoder(vae.post_quant_conv(latents + 0.1 * latents.std() * torch.randn_like(latents)))
        return F.mse_loss(decoded, batch)

    for_still_images(vae)
    fit("VAE", vae, VAE_STEPS, 1e-2, loss)
    with torch.no_grad():
        latents = vae.encode(pictures).latent_dist.mean.squeeze(2)
    std, mean = torch.std_mean(latents, (0, 2, 3), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return dict(zip(SIGNS, F.pixel_unshuffle((latents - mean) / std, PATCH).flatten(2).mT, strict=True))


def pretrain(family, folder):
    random.seed(0)
    torch.manual_seed(0)
    parts = tiny_parts([*COLOURS, *(f' "{word}"' for word in WORDS)])
    pipeline = importlib.import_module(f"relax_{family}.testing").tiny_pipeline(parts, **SHAPE)
    tokens, bridge = train_vae(pipeline.vae), build(Registry(), "bridge", family, {}, key="bridge")
    model = bridge.model_class(pipeline.transformer, folder)
    speed_up_linear_layers(model)
    with torch.no_grad():
        texts = {sign: bridge.encode(pipeline, prompt(*sign), torch.device("cpu")) for sign in SIGNS}

    def loss():
        total = 0
        for colour, word in random.sample(SIGNS, 4):
            shown = [word if random.random() < FAITHFUL_SHARE else random.choice(WORDS) for _ in range(8)]
            data = torch.stack([tokens[colour, word] for word in shown])
            noise, sigma = torch.randn_like(data), torch.rand(len(data)).sqrt()
            velocity = model.velocity(noised(data, noise, sigma), sigma, [texts[colour, word]], GRID, 1.0)
            total += F.mse_loss(velocity, noise - data) / 4
        return total

    fit("transformer", model, TRANSFORMER_STEPS, 5e-3, loss)
    pipeline.save_pretrained(unfinished := folder.with_suffix(".unfinished"))
    unfinished.rename(folder)


def run(family, *arguments):
    overrides = [argument for argument in arguments if "=" in argument]
    folder = Path(next((argument for argument in arguments if "=" not in argument), f"runs/{family}"))
    if not (folder / "base").exists():
        pretrain(family, folder / "base")
    for name, signs in {"train": [sign for sign in SIGNS if sign not in HELD_OUT], "held-out": HELD_OUT}.items():
        (folder / f"{name}.txt").write_text("".join(prompt(*sign) + "\n" for sign in signs))
    paths = {"model.path": "base", "data.path": "train.txt", "eval.path": "held-out.txt", "run.dir": "rl"}
    settings = [f"{key}={folder / name}" for key, name in paths.items()]
    if not (code := main(["train", str(Path(__file__).with_name(f"{family}.yaml")), *settings, *overrides])):
        print(f"The grids from before and after are the files rollouts/eval-*.png of the run, in {folder}")
    return code


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]) if sys.argv[1:2] in (["qwen_image"], ["krea2"]) else __doc__)
