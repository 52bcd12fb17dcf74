"""A model under a head, run on a micro-batch of samples."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relax_core.interfaces.bridge import LanguageModel
from relax_core.modeling.attention import pack
from relax_core.modeling.heads import Head
from relax_core.samples import Sample, step_mask, upload


class Scorer(nn.Module):
    def __init__(self, model: LanguageModel, head: Head, device: torch.device, *, compiles: bool) -> None:
        super().__init__()
        self.model, self.head, self.device = model, head, device
        head.attach(model, compiles=compiles)

    def forward(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """The head's outputs at each sample's trained tokens, as [samples, steps]. Padding repeats a real value."""
        inputs = [sample.inputs for sample in samples]
        hidden, paths = self._packed(inputs) if self.model.packs else self._padded(inputs)
        rows = np.concatenate([path[s.trained[1 : len(path) + 1]] for s, path in zip(samples, paths, strict=True)])
        targets = np.concatenate([sample.ids[sample.trained] for sample in samples])
        # Replies that start alike ask the head the same question.
        pairs, answer_of = np.unique(rows.astype(np.int64) << 32 | targets, return_inverse=True)
        pairs = np.resize(pairs, max(len(pairs), 2))  # The compiler treats a single row as a shape of its own.
        # Unlike indexing, embedding sums repeated rows' gradients in a fixed order on every device.
        picked = F.embedding(upload(pairs >> 32, self.device), hidden)
        outputs = self.head(picked, upload(pairs & 0xFFFFFFFF, self.device))
        mask = step_mask([sample.steps for sample in samples])
        layout = np.zeros(mask.shape, np.int64)
        layout[mask] = answer_of
        index = upload(layout, self.device)
        return {name: F.embedding(index, values[:, None])[..., 0] for name, values in outputs.items()}

    def _packed(self, inputs: Sequence[np.ndarray]) -> tuple[Tensor, Sequence[np.ndarray]]:
        forest, attention = pack(inputs, self.device)
        ids, positions = (upload(array.astype(np.int64), self.device) for array in (forest.ids, forest.positions))
        return self.model.hidden(ids, positions, attention), forest.paths

    def _padded(self, inputs: Sequence[np.ndarray]) -> tuple[Tensor, Sequence[np.ndarray]]:
        present = step_mask([len(ids) for ids in inputs])
        ids = np.zeros(present.shape, np.int64)
        ids[present] = np.concatenate(inputs)
        hidden = self.model.unpacked_hidden(upload(ids, self.device)).flatten(0, 1)
        return hidden, [row * len(present[0]) + np.arange(len(tokens)) for row, tokens in enumerate(inputs)]
