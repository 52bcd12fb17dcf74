"""Heads: from the hidden states at trained positions to what a loss reads."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from relax_core.interfaces.bridge import Classes, LanguageModel
from relax_core.job import Job
from relax_core.modeling.compiling import compiled

# The logit of a token that cannot be drawn. Finite, so that its probability times its log-prob is 0.
NEVER = -1e30
LOGITS_PER_CHUNK = {"cuda": 2**29, "cpu": 2**24}
# Chunks are recomputed for the backward pass, except the last few, whose logits may take this share of a GPU.
KEPT_SHARE = 0.05


def tempered(logits: Tensor, vocab_size: int, temperature: Tensor | float) -> Tensor:
    """The policy's logits, in float32. The sampler and the trainer both get them here."""
    logits = logits.float() / temperature
    if vocab_size < logits.shape[-1]:
        logits = logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) >= vocab_size, NEVER)
    return logits


def nucleus_floor(logits: Tensor, top_p: Tensor | float) -> Tensor:
    """The least logit among the fewest tokens that hold `top_p` of the probability, as [rows, 1]."""
    ordered = logits.detach().sort(descending=True).values
    left_after = ordered.softmax(-1).flip(-1).cumsum(-1).flip(-1)[:, 1:]
    return ordered.gather(1, (left_after > 1 - top_p).sum(-1, keepdim=True))


class Head(nn.Module):
    """Maps hidden states [tokens, size] and the ids that followed them to named outputs, each [tokens, ...]."""

    def load_model(self, job: Job) -> LanguageModel:
        return job.load_model()

    def attach(self, model: LanguageModel, *, compiles: bool) -> None:
        """Create any weights of the head's own."""


class LogProbHead(Head):
    """Gives "logp", and "entropy" if asked, a chunk at a time, so that its memory does not grow with the tokens.

    `vocab_size` leaves out the head's padding rows, as the sampler does. None keeps them, as transformers does.
    """

    def __init__(
        self, vocab_size: int | None, temperature: float = 1.0, top_p: float = 1.0, *, entropy: bool = False
    ) -> None:
        super().__init__()
        self.vocab_size, self.temperature, self.top_p, self.entropy = vocab_size, temperature, top_p, entropy

    def attach(self, model: LanguageModel, *, compiles: bool) -> None:
        with torch.no_grad():
            self._width = model.logits(next(model.parameters()).new_zeros(1, model.hidden_size)).shape[-1]
        score = partial(self._score, model.logits)
        self._score_chunk = compiled(score) if compiles else score

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        rows_per_chunk = max(4, LOGITS_PER_CHUNK[hidden.device.type] // self._width)
        count = -(-len(hidden) // rows_per_chunk)
        room = KEPT_SHARE * torch.cuda.get_device_properties(hidden.device).total_memory if hidden.is_cuda else 0
        kept = max(1, int(room / (rows_per_chunk * self._width * hidden.element_size())))
        recomputed = partial(checkpoint, self._score_chunk, use_reentrant=False, preserve_rng_state=False)
        chunks = [
            (recomputed if index < count - kept else self._score_chunk)(*rows)
            for index, rows in enumerate(zip(hidden.chunk(count), targets.chunk(count), strict=True))
        ]
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _score(self, to_logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        logits = tempered(to_logits(hidden), self.vocab_size or self._width, self.temperature)
        if self.top_p < 1:
            # The sampled token was inside the nucleus, even if rounding or an update has since pushed it out.
            floor = nucleus_floor(logits, self.top_p).minimum(logits.detach().gather(1, targets[:, None]))
            logits = logits.masked_fill(logits < floor, NEVER)
        logprobs = logits.log_softmax(-1)
        outputs = {"logp": -F.nll_loss(logprobs, targets, reduction="none")}
        if self.entropy:
            outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        return outputs


class ValueHead(Head):
    """Gives "value": the reward that the critic expects from here on. It starts at 0."""

    def attach(self, model: LanguageModel, *, compiles: bool) -> None:
        self.weight = nn.Parameter(torch.zeros(model.hidden_size))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"value": hidden.float() @ self.weight.float() + self.bias.float()}


class ClassHead(Head):
    """Gives "scores", one for each class. The model is loaded with this head in place of its vocabulary's."""

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.classes = classes

    def load_model(self, job: Job) -> LanguageModel:
        job.classes = self.classes
        return job.bridge.load_classifier(job.model_path, self.classes)

    def attach(self, model: LanguageModel, *, compiles: bool) -> None:
        self._scores = model.logits

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"scores": self._scores(hidden)}
