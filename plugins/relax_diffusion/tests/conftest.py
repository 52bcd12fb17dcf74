import os
from functools import cache
from itertools import count

import pytest
import torch

from relax_core.cli import main
from relax_core.config_parser import load_config
from relax_core.job import Job
from relax_core.testing.runs import Run

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

REWARD = "def red(image):\n    return image.resize((1, 1)).getpixel((0, 0))[0] + image.getpixel((3, 3))[1] / 7\n"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny pipeline. Tests must not change it."""

    @cache
    def write(family="qwen_image"):
        folder = tmp_path_factory.mktemp(family)
        pytest.importorskip(f"relax_{family}.testing").tiny_pipeline().save_pretrained(folder)
        return folder

    return write


@pytest.fixture(params=["qwen_image", "krea2"])
def family(request):
    return request.param


@pytest.fixture
def settings(checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f'a sign "{"ab" * length}"\n' for length in range(1, 9)))
    (tmp_path / "reward.py").write_text(REWARD)
    return [
        f"model.path={checkpoint()}", f"data.path={tmp_path}/prompts.txt", f"run.dir={tmp_path}/run",
        f"reward.name={tmp_path}/reward.py:red", "reward.workers=1", "model.dtype=float32", "model.compile=false",
        "task.name=flow_grpo", "task.height=16", "task.width=24", "task.steps=4",
        "rollout.prompts_per_step=3", "rollout.group_size=3", "optim.lr=0.003", "run.steps=3",
    ]  # fmt: skip


@pytest.fixture
def job_of(settings):
    return lambda *overrides: Job(load_config(None, [*settings, *overrides]))


@pytest.fixture
def train(settings, tmp_path):
    """Runs `relax train`, into a new folder unless one is given."""
    numbers = count()

    def run(*overrides, folder=None):
        folder = folder or tmp_path / f"run-{next(numbers)}"
        assert main(["train", *settings, f"run.dir={folder}", *overrides]) == 0
        return Run(folder)

    return run


@pytest.fixture
def piped():
    """The image that diffusers' own pipeline makes of a request's latents."""
    from relax_diffusion.rollout import START

    def run(pipeline, request):
        pipeline.set_progress_bar_config(disable=True)
        latents = torch.stack([request.noise(16, START, member) for member in range(request.images)])
        is_krea = type(pipeline).__name__ == "Krea2Pipeline"
        guidance = {"guidance_scale": request.guidance - 1} if is_krea else {"true_cfg_scale": request.guidance}
        images = pipeline(
            request.prompt, request.negative_prompt if request.guidance > 1 else None, latents=latents,
            height=8 * request.grid[0], width=8 * request.grid[1], num_inference_steps=request.steps,
            num_images_per_prompt=request.images, output_type="np", **guidance,
        ).images  # fmt: skip
        return torch.from_numpy(images) * 255

    return run
