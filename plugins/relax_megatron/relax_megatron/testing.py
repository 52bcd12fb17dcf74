"""For the tests of a bridge: runs a layout on real processes, and holds it against plain transformers."""

import gc
import multiprocessing
import os
import socket
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from relax_core.checkpoints.pieces import Pieces
from relax_core.interfaces.backend import Backend
from relax_core.job import Job
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.samples import Batch, Sample
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job, write_tiny_model
from relax_megatron.sources import region

TEMPERATURE, LR, WEIGHT_DECAY, STEPS = 0.7, 5e-4, 0.1, 2
TOLERANCE = 1e-4
IMPORTED_BY_RANKS = (
    "relax_megatron.factory",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.models.mimo",
    "transformers.models.auto.processing_auto",
)
Groups = Sequence[Sequence[Sample]]


def write_model(folder: Path, model_type: str, **settings: Any) -> Path:
    """A tiny checkpoint whose norms and biases are random too, so that two that are mixed up show."""
    file = write_tiny_model(folder, model_type, **{"num_hidden_layers": 4} | settings) / "model.safetensors"
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: weight + (weight.dim() == 1) * 0.2 * torch.randn(weight.shape, generator=generator).to(weight.dtype)
        for name, weight in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})
    return folder


def uneven_groups() -> list[list[Sample]]:
    """They share a system prompt, and have repeated replies and untrained tokens in mid-reply."""
    rng = np.random.default_rng(0)
    system, groups = rng.integers(0, VOCAB_SIZE, 6), []
    for lengths in ([3, 17, 1, 40], [9, 9, 2], [71]):
        prompt, group = np.append(system, rng.integers(0, VOCAB_SIZE, rng.integers(1, 12))), []
        replies = [rng.integers(0, VOCAB_SIZE, length) for length in lengths]
        for reply in [*replies, replies[0]]:
            trained = np.append(np.zeros(len(prompt), bool), np.arange(len(reply)) % 7 != 5)
            weight = rng.normal(size=trained.sum()).astype(np.float32)
            group.append(Sample(np.append(prompt, reply).astype(np.int32), trained, {"weight": weight}))
        groups.append(group)
    return groups


def weighted_logprobs(outputs: dict[str, Tensor], batch: Batch) -> Tensor:
    return (outputs["logp"] * batch.signals["weight"]).sum()


def plain_inputs(sample: Sample) -> dict[str, Tensor]:
    """What transformers takes for one sample, with any media as Qwen's models do."""
    ids = torch.from_numpy(sample.ids).long()[None]
    inputs = {"input_ids": ids} | ({"mm_token_type_ids": torch.zeros_like(ids)} if sample.media else {})
    for start, media in sample.media:
        inputs["mm_token_type_ids"][0, start + media.slots] = 2 if "video_grid_thw" in media.features else 1
        for name, array in media.features.items():
            inputs[name] = torch.cat([*([inputs[name]] if name in inputs else []), torch.from_numpy(array)])
    return inputs


def plain_logprobs(network: nn.Module, sample: Sample) -> Tensor:
    ids = torch.from_numpy(sample.ids).long()
    logprobs = (network(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[sample.trained[1:], 0]


class Trainee:
    """One rank's backend, with its share of the samples. Of four ranks, one has none."""

    def __init__(
        self, model: Path, *overrides: str, head: Head | None = None, reference: bool = False, groups: Groups = ()
    ) -> None:
        self.job: Job = tiny_job(model, ["backend.name=megatron", f"optim.weight_decay={WEIGHT_DECAY}", *overrides])
        self.job.uses_media = any(sample.media for group in groups for sample in group)
        self.job.replays_routing = any(sample.experts is not None for group in groups for sample in group)
        head = head or LogProbHead(VOCAB_SIZE, TEMPERATURE)
        self.backend: Backend = self.job.backend.start(self.job, head, reference=reference)
        self.groups = self.job.ranks.share(groups or uneven_groups())
        self.samples = [sample for group in self.groups for sample in group]

    def update(self, objective: Callable[..., Tensor] = weighted_logprobs, lr: float = LR) -> float:
        """Returns the gradient's norm."""
        self.backend.accumulate(self.backend.packing.in_order(self.groups), objective)
        norm = self.backend.finish_gradient(1.0)
        self.backend.apply_gradient(lr)
        return norm

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.cpu().clone() for name, weight in self.backend.weights()}

    def state(self) -> dict[str, Tensor]:
        """Whole, on every rank."""
        own = []
        for name, held in self.backend.state().items():
            boxes = held.boxes if isinstance(held, Pieces) else {(): held}
            own += [(name, held.shape, offsets, box.cpu().numpy()) for offsets, box in boxes.items()]
        state: dict[str, Tensor] = {}
        for name, shape, offsets, box in self.job.ranks.gather(own):
            state.setdefault(name, torch.full(shape, torch.nan))[region(offsets, box.shape)] = torch.from_numpy(box)
        return state


class PlainRun:
    """What transformers and torch's AdamW make of the same samples, taken one at a time."""

    def __init__(self, model: Path, network: nn.Module | None = None, groups: Groups = ()) -> None:
        self.model, self.groups = model, groups or uneven_groups()
        self.network = network or AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
        weights = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        optimizer = torch.optim.AdamW(weights.values(), lr=LR, weight_decay=WEIGHT_DECAY)
        self._logprobs: dict[bytes, Tensor] = {}
        self.norms = []
        for _ in range(STEPS):
            for sample in (sample for group in self.groups for sample in group):
                logprobs = self.logprobs(sample)
                self._logprobs.setdefault(sample.ids.tobytes(), logprobs.detach())
                (logprobs @ torch.from_numpy(sample.signals["weight"])).backward()
            self.norms.append(nn.utils.clip_grad_norm_(weights.values(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
        self._weights = {name: weight.detach() for name, weight in self.network.named_parameters()}
        self._moments = {name: optimizer.state[weight]["exp_avg"] for name, weight in weights.items()}

    def logprobs(self, sample: Sample) -> Tensor:
        return plain_logprobs(self.network, sample)

    def check(self, *overrides: str) -> Trainee:
        """On every rank: the backend has the same log-probs, gradients and updated weights."""
        trainee = Trainee(self.model, *overrides, groups=self.groups)
        for sample, logprobs in zip(trainee.samples, trainee.backend.predict(trainee.groups, "logp"), strict=True):
            np.testing.assert_allclose(logprobs, self._logprobs[sample.ids.tobytes()], atol=TOLERANCE, rtol=0)
        np.testing.assert_allclose([trainee.update() for _ in range(STEPS)], self.norms, rtol=TOLERANCE)
        state = trainee.state()
        for name, moment in self._moments.items():
            error = (state[f"exp_avg/{name}"] - moment).norm() / moment.norm()
            assert error < 10 * TOLERANCE, f"The gradient of {name} is off by {error:.2g} of its norm."
        torch.testing.assert_close(trainee.weights(), self._weights, atol=TOLERANCE, rtol=0)
        return trainee


def on_ranks(count: int, function: Callable[..., object], *args: Any, seconds: float = 300) -> None:
    """Call `function` in each of `count` connected processes on the CPU. Where there is a GPU, one rank runs here.

    They are forked, which spares each the imports.
    """
    if torch.cuda.is_available():
        if count > 1:
            pytest.skip("several ranks are tested with CUDA_VISIBLE_DEVICES empty")
        function(*args)
        return
    for module in IMPORTED_BY_RANKS:
        import_module(module)
    context, running = multiprocessing.get_context("fork"), {}
    with TemporaryDirectory() as folder:
        for rank in range(count):
            reader, writer = context.Pipe(duplex=False)
            running[reader] = context.Process(target=_rank, args=(rank, count, folder, writer, function, args))
            running[reader].start()
            writer.close()
        try:
            while running:
                ended = wait(list(running), seconds)
                assert ended, "The ranks hang."
                for reader in running.keys() & ended:
                    try:
                        error = reader.recv()
                    except EOFError:
                        error = "A rank died."
                    if error:
                        pytest.fail(error, pytrace=False)
                    running.pop(reader).join()
        finally:
            for process in running.values():
                process.kill()
                process.join()


def _rank(rank: int, count: int, folder: str, report: Connection, function: Callable[..., object], args: Any) -> None:
    gc.freeze()  # A collection would copy every page that the fork shares.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    try:
        if count > 1:
            dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), count, rank)
        function(*args)
        if count > 1:
            dist.barrier()
        report.send("")
    except BaseException:
        report.send(f"On rank {rank}: {traceback.format_exc()}")
