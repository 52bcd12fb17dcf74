"""Supervised fine-tuning: the mean cross-entropy over the step's trained tokens."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from relax_core import option
from relax_core.builtin.supervised.encoding import Encoder, cut
from relax_core.builtin.supervised.generation import ReplyWriter
from relax_core.builtin.supervised.task import Outputs, SupervisedTask
from relax_core.config import DataConfig
from relax_core.data.examples import Example, read_demonstration
from relax_core.data.tables import Record
from relax_core.job import Job
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.samples import Batch, Sample

# Keeps the exponential of a diverged loss finite.
MAX_LOG_PERPLEXITY = 700


@dataclass
class Sft(SupervisedTask):
    truncate: bool = option(False, "Cut a row at max_tokens, and leave it out only if nothing to train remains.")
    generate: int = option(0, "Evaluation also writes each row's last reply, up to this many tokens.", at_least=0)

    counts_tokens = True

    def read(self, record: Record, data: DataConfig) -> Example:
        return read_demonstration(record, data)

    def samples(self, example: Example, encoder: Encoder) -> list[Sample]:
        return encoder.replies(example.conversations[0])

    def shorten(self, samples: list[Sample], limit: int) -> list[Sample]:
        return [short for sample in samples if self.truncate and (short := cut(sample, limit)).steps]

    def reply_writer(self, job: Job) -> ReplyWriter | None:
        return ReplyWriter(job, self.generate) if self.generate else None

    def head(self, encoder: Encoder) -> Head:
        return LogProbHead(None)

    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs["logp"].where(batch.mask, 0).sum(), "count": batch.mask.sum()}

    def predictions(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        totals = outputs["logp"].where(batch.mask, 0).sum(-1).tolist()
        return [{"loss": -total / s.steps, "tokens": s.steps} for total, s in zip(totals, batch.samples, strict=True)]

    def derived(self, metrics: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metrics["loss"], MAX_LOG_PERPLEXITY))}
