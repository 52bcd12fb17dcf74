"""What the suites that run a model share: a checkpoint, and a plain forward pass to hold the results against."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from relax_core.interfaces.engine import Completion, Engine, Request
from relax_core.job import Job
from relax_core.testing.contracts.base import Contract
from relax_core.testing.tiny import VOCAB_SIZE, write_tiny_model

# From one sequence's ids, [tokens], to the logits that follow each, [tokens, vocabulary].
Forward = Callable[[Tensor], Tensor]

MAX_LENGTH = 64
PATIENCE_SECONDS = 60
# Two that share a prefix, one that is a prefix of those, and a single token.
PROMPTS = [
    np.array(ids, np.int32) for ids in ([5, 9, 7, 12, 6, 11, 30, 21, 17], [5, 9, 7, 12, 6, 11, 40, 8], [5, 9, 7], [14])
]


class ModelContract(Contract):
    """For an architecture that transformers lacks, override `write_checkpoint` and `plain_forward`."""

    model_type = "llama"

    # How far a log-prob may be from that of the plain forward pass.
    tolerance = 1e-3

    folder: Path

    def write_checkpoint(self, folder: Path) -> None:
        """A float32 checkpoint with its tokenizer. Its dropout, padding rows and sampling settings must not count."""
        write_tiny_model(folder, self.model_type, vocab_size=VOCAB_SIZE + 61, attention_dropout=0.5)
        GenerationConfig(do_sample=True, top_k=1, repetition_penalty=2.0, eos_token_id=0).save_pretrained(folder)

    def plain_forward(self, checkpoint: Path) -> Forward:
        """The checkpoint's model, run by code that owes nothing to the component."""
        network = AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager", dtype=torch.float32)
        return lambda ids: network(ids[None], use_cache=False).logits[0]

    @pytest.fixture(autouse=True)
    def _use_temporary_folder(self, tmp_path: Path) -> None:
        self.folder = tmp_path

    @cached_property
    def checkpoint(self) -> Path:
        (folder := self.folder / "checkpoint").mkdir()
        self.write_checkpoint(folder)
        return folder

    @cached_property
    def job(self) -> Job:
        return self.job_on(self.checkpoint)

    def changed_weights(self, seed: int = 0) -> dict[str, Tensor]:
        """The checkpoint's weights, with noise on every one."""
        generator = torch.Generator().manual_seed(seed)
        named = self.job.bridge.load(str(self.checkpoint)).network.named_parameters()
        return {name: x.detach() + 0.1 * torch.randn(x.shape, generator=generator) for name, x in named}

    def saved(self, weights: Mapping[str, Tensor]) -> Path:
        """Another checkpoint, which holds `weights`."""
        folder = Path(mkdtemp(dir=self.folder))
        self.job.bridge.load(str(self.checkpoint)).save(weights, folder)
        self.job.model.tokenizer.save_pretrained(folder)
        return folder

    def running_engine(self, checkpoint: Path | None = None) -> closing[Engine]:
        job = self.job_on(checkpoint) if checkpoint else self.job
        return closing(job.component("engine", "embedded").start(job, MAX_LENGTH))

    @torch.no_grad()
    def policy(self, forward: Forward, ids: np.ndarray, temperature: float = 1.0, top_p: float = 1.0) -> Tensor:
        """The log-probs of the token after each of `ids`, as [tokens, vocabulary]."""
        logits = forward(torch.from_numpy(ids).long())[:, : self.job.model.vocab_size].double() / temperature
        if top_p < 1:
            chances = logits.softmax(-1)
            likelier = (chances[:, None] * (chances[:, None] > chances[..., None])).sum(-1)
            logits = logits.masked_fill(likelier >= top_p, -torch.inf)
        return logits.log_softmax(-1)

    def assert_sampled_from(self, checkpoint: Path, asked: Sequence[Request], replies: Sequence[Completion]) -> None:
        forward = self.plain_forward(checkpoint)
        for request, reply in zip(asked, replies, strict=True):
            assert reply.ids.max() < self.job.model.vocab_size, "A padding row of the head was sampled."
            ids = np.concatenate([request.prompt, reply.ids[:-1]])
            policy = self.policy(forward, ids, request.temperature or 1.0, request.top_p)[len(request.prompt) - 1 :]
            expected = policy[range(len(reply.ids)), reply.ids.tolist()]
            assert reply.logprobs.tolist() == pytest.approx(expected.tolist(), abs=self.tolerance), request


def requests(temperature: float = 1.0, top_p: float = 1.0, max_tokens: int = 6) -> list[Request]:
    return [Request(prompt, max_tokens, seed, temperature, top_p) for seed, prompt in enumerate(PROMPTS)]


def sample(engine: Engine, asked: Sequence[Request]) -> list[Completion]:
    return [future.result(PATIENCE_SECONDS) for future in engine.submit(asked)]


def ids_of(replies: Sequence[Completion]) -> list[list[int]]:
    return [reply.ids.tolist() for reply in replies]


def versions_of(replies: Sequence[Completion]) -> set[int]:
    return {version for reply in replies for version in reply.versions.tolist()}
