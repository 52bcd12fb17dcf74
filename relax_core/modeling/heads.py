"""Heads: from the hidden states at trained positions to what a loss reads."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from relax_core.interfaces.bridge import Classes, LanguageModel, OutputLayer, VocabularyPart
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

    # Set if the model is loaded as a classifier.
    classes: Classes | None = None

    def load_model(self, job: Job) -> LanguageModel:
        if not self.classes:
            return job.load_model()
        job.classes = self.classes
        return job.bridge.load_classifier(job.model_path, self.classes)

    def attach(self, model: OutputLayer, *, compiles: bool) -> None:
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

    def attach(self, model: OutputLayer, *, compiles: bool) -> None:
        with torch.no_grad():
            self._width = model.logits(next(model.parameters()).new_zeros(1, model.hidden_size)).shape[-1]
        self._part = part = model.vocabulary_part
        score = partial(self._score_part, part) if part else partial(self._score, model.logits)
        self._score_chunk = compiled(score) if compiles else score

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if not (part := self._part):
            return self._in_chunks(hidden, targets)
        floors = [self._floors(part, hidden, targets)] if self.top_p < 1 else []
        own = self._in_chunks(part.enter(hidden), targets, *floors)
        # Only a few numbers for each token pass between the ranks.
        parts = {name: part.gathered(values[:, None]) for name, values in own.items()}
        outputs = {"logp": parts["picked"].sum(-1) - parts["mass"].logsumexp(-1)}
        if self.entropy:
            log_shares = parts["mass"].log_softmax(-1)
            outputs["entropy"] = (log_shares.exp() * (parts["entropy"] - log_shares)).sum(-1)
        return outputs

    def _in_chunks(self, hidden: Tensor, *others: Tensor) -> dict[str, Tensor]:
        rows_per_chunk = max(4, LOGITS_PER_CHUNK[hidden.device.type] // self._width)
        count = -(-len(hidden) // rows_per_chunk)
        room = KEPT_SHARE * torch.cuda.get_device_properties(hidden.device).total_memory if hidden.is_cuda else 0
        kept = max(1, int(room / (rows_per_chunk * self._width * hidden.element_size())))
        recomputed = partial(checkpoint, self._score_chunk, use_reentrant=False, preserve_rng_state=False)
        chunks = [
            (recomputed if index < count - kept else self._score_chunk)(*rows)
            for index, rows in enumerate(zip(*(x.chunk(count) for x in (hidden, *others)), strict=True))
        ]
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _score(self, to_logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        logits = self._tempered(to_logits(hidden))
        if self.top_p < 1:
            logits = logits.masked_fill(logits < self._floor(logits, targets), NEVER)
        logprobs = logits.log_softmax(-1)
        outputs = {"logp": -F.nll_loss(logprobs, targets, reduction="none")}
        if self.entropy:
            outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        return outputs

    def _score_part(
        self, part: VocabularyPart, hidden: Tensor, targets: Tensor, floor: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Within this rank's part: the log of its mass, the target's logit or else 0, and the entropy."""
        logits = self._tempered(part.logits(hidden), part.start)
        is_target = torch.arange(logits.shape[-1], device=logits.device) + part.start == targets[:, None]
        if floor is not None:
            logits = logits.masked_fill((logits < floor) & ~is_target, NEVER)
        outputs = {"mass": logits.logsumexp(-1), "picked": logits.where(is_target, 0).sum(-1)}
        if self.entropy:
            logprobs = logits.log_softmax(-1)
            outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        return outputs

    @torch.no_grad()
    def _floors(self, part: VocabularyPart, hidden: Tensor, targets: Tensor) -> Tensor:
        rows = max(4, LOGITS_PER_CHUNK[hidden.device.type] // self._width)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([self._floor(self._tempered(part.gathered(part.logits(x))), ids) for x, ids in chunks])

    def _tempered(self, logits: Tensor, start: int = 0) -> Tensor:
        return tempered(logits, (self.vocab_size or self._width) - start, self.temperature)

    def _floor(self, logits: Tensor, targets: Tensor) -> Tensor:
        # The sampled token was inside the nucleus, even if rounding or an update has since pushed it out.
        return nucleus_floor(logits, self.top_p).minimum(logits.detach().gather(1, targets[:, None]))


class ValueHead(Head):
    """Gives "value": the reward that the critic expects from here on. It starts at 0."""

    def attach(self, model: OutputLayer, *, compiles: bool) -> None:
        self.weight = nn.Parameter(torch.zeros(model.hidden_size))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"value": hidden.float() @ self.weight.float() + self.bias.float()}


class ClassHead(Head):
    """Gives "scores", one for each class. The model is loaded with this head in place of its vocabulary's."""

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.classes = classes

    def attach(self, model: OutputLayer, *, compiles: bool) -> None:
        self._scores = model.logits

    def forward(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"scores": self._scores(hidden)}
