"""The loss of multi-token prediction, in which depth d at position t predicts token t + d + 1."""

from collections import Counter

import numpy as np
from torch import Tensor

from relax_core.config import MtpConfig
from relax_core.interfaces.loss import AGGREGATIONS, Aggregation
from relax_core.ranks import Ranks
from relax_core.samples import Batch, pad, step_mask, upload

# A backend's output, [samples, steps, depths]: the log-prob that each depth gave to each trained token.
MTP_OUTPUT = "mtp_logp"
# In a model's folder. It is a safetensors file, but by that suffix a server would take it for a part of the model.
MTP_WEIGHTS = "mtp.weights"


class MtpLoss:
    """What a task adds to its own summed loss, so that the two are divided alike."""

    def __init__(self, settings: MtpConfig, aggregation: Aggregation = AGGREGATIONS["token-mean"]) -> None:
        self.is_on, self._weight, self._aggregation = settings.depths > 0, settings.weight, aggregation
        self._depths = np.arange(1, settings.depths + 1)
        self._sums: Counter[str] = Counter()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> Tensor | float:
        if (logp := outputs.get(MTP_OUTPUT)) is None:
            return 0.0
        places = [np.flatnonzero(sample.trained).astype(np.float32) for sample in batch.samples]
        # A sample's first tokens have no position that far before them.
        predicted = pad(places, step_mask([len(row) for row in places]))[..., None] > self._depths
        losses = -logp.where(upload(predicted, logp.device), 0)
        totals, counts = losses.detach().sum((0, 1)).double(), predicted.sum((0, 1))
        for depth, total, count in zip(self._depths, totals, counts, strict=True):
            self._sums.update({f"loss_{depth}": total, f"tokens_{depth}": count})
        return self._weight * self._aggregation.total(losses.mean(-1), batch.mask, batch.signals.get("episode_steps"))

    def means(self, ranks: Ranks) -> dict[str, float]:
        """Each depth's cross-entropy over all ranks, since the last call. Every rank must ask at once."""
        sums = ranks.sum({name: float(value) for name, value in self._sums.items()}) if self.is_on else Counter()
        self._sums.clear()
        return {f"mtp/loss_{d}": sums[f"loss_{d}"] / count for d in self._depths if (count := sums[f"tokens_{d}"])}
