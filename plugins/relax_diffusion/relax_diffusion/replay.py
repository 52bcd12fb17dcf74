"""How the backend runs an image model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from relax_core.interfaces.backend import Workload
from relax_core.interfaces.bridge import Model
from relax_core.job import Job
from relax_diffusion.model import Grid, ImageModel


@dataclass
class Rows:
    """A micro-batch: latents of one prompt, and what the loss reads beside their velocities."""

    x: Tensor
    sigma: Tensor
    texts: Sequence[Tensor]
    signals: dict[str, Tensor] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return len(self.x) * sum(self.x.shape[1] + len(text) for text in self.texts)

    def to(self, device: torch.device) -> "Rows":
        def moved(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        signals = {name: moved(values) for name, values in self.signals.items()}
        return Rows(moved(self.x), moved(self.sigma), list(map(moved, self.texts)), signals)


class Velocities(nn.Module):
    def __init__(self, model: ImageModel, grid: Grid, guidance: float) -> None:
        super().__init__()
        self.model, self._grid, self._guidance = model, grid, guidance

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        # Cloned, since FSDP warns of an output that is a view.
        return {"velocity": self.model.velocity(rows.x, rows.sigma, rows.texts, self._grid, self._guidance).clone()}


@dataclass
class Denoising(Workload[Rows]):
    job: Job
    grid: Grid
    guidance: float

    def runner(self, model: Model) -> nn.Module:
        assert isinstance(model, ImageModel)
        return Velocities(model, self.grid, self.guidance)

    def filler(self, model: Model) -> Rows:
        assert isinstance(model, ImageModel)
        texts = [torch.ones(2, *model.text_shape, dtype=self.job.dtype)] * (1 if self.guidance == 1 else 2)
        return Rows(torch.ones(1, self.grid[0] * self.grid[1], model.channels), torch.ones(1), texts).to(
            self.job.device
        )
