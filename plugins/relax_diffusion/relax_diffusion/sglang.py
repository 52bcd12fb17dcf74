"""Samples on SGLang's diffusion servers, which load new weights from files."""

import json
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import torch
from safetensors.torch import load
from torch import Tensor

from relax_core import UserError, option
from relax_core.export.shards import save_tensors
from relax_core.interfaces.launcher import Demand
from relax_core.job import Job
from relax_core.rank_processes import sockets_on
from relax_core.serving.process import Program, free_port
from relax_core.serving.server import Server
from relax_diffusion.engine import ImageEngine, ImageEngines
from relax_diffusion.flow_grpo import FlowGrpo
from relax_diffusion.model import TRANSFORMER, ImageBridge
from relax_diffusion.pool import ServerPool
from relax_diffusion.rollout import ImageRequest, Rollout

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


@dataclass
class Sglang(ImageEngines):
    default_sync = "image_weights"

    servers: int = option(1, "Servers to start, each with a GPU that no rank uses.", at_least=1)
    command: str = option("sglang serve", "Starts a server. Add any arguments of your own.")

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        if not isinstance(job.task, FlowGrpo):
            raise UserError(
                f"engine.name: SGLang cannot serve task.name={job.config.task['name']}, as it gives no velocity "
                "outside its own trajectories. Use image_workers."
            )
        if job.task.same_latent:
            raise UserError("SGLang starts each image from a latent of its own. Set task.same_latent=false.")
        if not (isinstance(job.bridge, ImageBridge) and job.bridge.sglang_id):
            raise UserError(f"engine.name: image_sglang does not serve {job.config.model.path}. Use image_workers.")
        if job.launcher.spans_machines:
            raise UserError("engine.name: image_sglang reads weights from this machine's disk. Use image_workers.")
        if not shutil.which(program := next(iter(shlex.split(self.command)), "")):
            raise UserError(f"engine.command: there is no program {program!r}.")
        job.demands[job.engine_key] = Demand(job.engine_key, self.servers, gpus_each=1 if job.on_gpu else None)

    def start(self, job: Job, max_length: int = 0) -> ImageEngine:
        return SglangPool(job, shlex.split(self.command))


@dataclass
class SglangProgram(Program):
    command: list[str]
    token: str

    def invocation(self, host: str, port: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        # In a file, since any user can read a command line.
        (config := folder / "keys.json").write_text(json.dumps({"api_key": self.token, "admin_api_key": self.token}))
        settings = {
            "config": config, "host": host, "port": port, "master-port": free_port(host),
            "scheduler-port": free_port(host), "output-path": folder, "input-save-path": folder,
        }  # fmt: skip
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        return [*self.command, *arguments], sockets_on(host)


class SglangPool(ServerPool):
    def __init__(self, job: Job, command: list[str]) -> None:
        assert isinstance(job.bridge, ImageBridge) and job.bridge.sglang_id
        precisions = ("--dit-precision", "--vae-precision", "--text-encoder-precisions")
        self._command = [
            *command, "--model-path", job.model_path, "--model-id", job.bridge.sglang_id, "--warmup-mode", "off",
            *(word for name in precisions for word in (name, PRECISIONS[job.dtype])),
        ]  # fmt: skip
        self._token_pixels, self._version = job.bridge.token_pixels(job.model_path), 0
        super().__init__(job)

    def program(self, token: str) -> Program:
        return SglangProgram(self._command, token)

    async def sample(self, server: Server, request: ImageRequest) -> Rollout:
        window = range(request.window_start, request.window_stop)
        body = {
            "prompt": request.prompt,
            "negative_prompt": request.negative_prompt,
            "guidance_scale": request.guidance,
            "true_cfg_scale": request.guidance,
            "seed": request.seed >> 2,  # It adds each image's index.
            "generator_device": "cpu",
            "height": request.grid[0] * self._token_pixels,
            "width": request.grid[1] * self._token_pixels,
            "num_inference_steps": request.steps,
            "num_outputs_per_prompt": request.images,
            "rollout_sde_type": request.transition if window else "ode",
            "rollout_noise_level": request.noise_level,
            "rollout_log_prob_no_const": not window or request.transition == "cps",
            "rollout_sde_step_indices": list(window),
            "rollout_return_step_indices": [*window, window.stop] if window else [request.steps],
            "rollout_return_dit_trajectory": True,
            "rollout_return_denoising_env": True,
            "rollout_debug_mode": False,
            "suppress_logs": True,
        }
        answers = msgpack.unpackb(await self._ask(server, "/rollout/generate", json.dumps(body).encode()))
        given, pixels = answers[0]["denoising_env"], torch.stack([_tensor(a["generated_output"]) for a in answers])
        latents = torch.stack([_tensor(answer["dit_trajectory"]["latents"]) for answer in answers]).float()
        return Rollout(
            images=(pixels.squeeze(2).float() * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous(),
            text=self._text(given["pos_cond_kwargs"]),
            negative_text=self._text(given["neg_cond_kwargs"]) if request.guidance != 1 else torch.empty(0),
            sigmas=_tensor(answers[0]["dit_trajectory"]["sigmas"]),
            valid=torch.tensor([step in window for step in range(request.steps)]),
            latents=latents,
            logp=torch.stack([_tensor(answer["rollout_log_probs"]) for answer in answers])[:, list(window)],
            probed=latents[:, :0],
            version=torch.tensor(self._version),
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int, *, share: bool = False) -> None:
        with tempfile.TemporaryDirectory(prefix="relax-weights-") as folder:
            Path(folder, TRANSFORMER).mkdir()
            for number, bucket in enumerate(self._buckets(weights)):
                save_tensors(bucket, Path(folder, TRANSFORMER, f"{number}.safetensors"))
            body = {"model_path": folder, "target_modules": [TRANSFORMER]}
            self._tell_all("/update_weights_from_disk", json.dumps(body).encode())
        self._version = version

    def _text(self, conditions: dict[str, Any]) -> Tensor:
        (states,) = conditions["encoder_hidden_states"]
        return _tensor(states)[: conditions["txt_seq_lens"][0]].to(self._job.dtype)


def _tensor(packed: dict[str, Any]) -> Tensor:
    return load(packed["data"])["t"]
