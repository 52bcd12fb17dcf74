"""A model under a head, run on a micro-batch."""

import torch.nn.functional as F
from torch import Tensor, nn

from relax_core.interfaces.bridge import LanguageModel
from relax_core.modeling.heads import Head
from relax_core.modeling.packing import MicroBatch
from relax_core.modeling.routing import Routing


class Scorer(nn.Module):
    def __init__(self, model: LanguageModel, head: Head, *, compiles: bool, routing: Routing | None = None) -> None:
        super().__init__()
        self.model, self.head, self.routing = model, head, routing
        head.attach(model, compiles=compiles)

    def forward(self, micro_batch: MicroBatch, *, replays: bool = True) -> dict[str, Tensor]:
        """The head's outputs at each sample's trained tokens, as [samples, steps, ...]. Padding repeats real values."""
        inputs = micro_batch.staged()
        if self.routing:
            self.routing.replay(inputs.experts if replays else None, inputs.ids)
        if inputs.media:
            hidden = self.model.hidden_with_media(inputs.ids, inputs.media, inputs.attention).flatten(0, -2)
        elif inputs.attention:
            hidden = self.model.hidden(inputs.ids, inputs.positions, inputs.attention)
        else:
            hidden = self.model.unpacked_hidden(inputs.ids).flatten(0, 1)
        outputs = self.head(take(hidden, inputs.rows), inputs.targets)
        # Cloned, since FSDP warns of an output that is a view.
        return {name: take(values, inputs.layout).clone() for name, values in outputs.items()}


def take(values: Tensor, index: Tensor) -> Tensor:
    # Unlike indexing, embedding sums repeated rows' gradients in a fixed order on every device.
    return F.embedding(index, values.reshape(len(values), -1)).view(*index.shape, *values.shape[1:])
