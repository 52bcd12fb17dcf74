"""What the algorithms share: the settings of sampling, and what each must supply."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relax_core import UserError, option
from relax_core.config import Config
from relax_core.data.prompts import PromptRows
from relax_core.data.rows import Row
from relax_core.interfaces.task import Preview, Report, Task, Trainer
from relax_core.job import Job
from relax_core.rewards.parts import RewardParts
from relax_core.rewards.scoring import Scoring
from relax_core.samples import Sample
from relax_diffusion.engine import ImageEngines
from relax_diffusion.evaluation import evaluate
from relax_diffusion.groups import Group, GroupSampler, Order
from relax_diffusion.model import Grid, ImageBridge
from relax_diffusion.prompts import PromptLimit
from relax_diffusion.replay import Rows
from relax_diffusion.rollout import ImageRequest

TRAINING_STREAM, EVALUATION_STREAM = 0, 1
TEXT_SECTIONS = ("loss", "filter", "dialect", "teachers", "judges")


@dataclass
class ImageTask(Task):
    makes = "images"

    height: int = option(512, "Of an image, in pixels.", at_least=1, at_most=4096)
    width: int = option(512, "Of an image, in pixels.", at_least=1, at_most=4096)
    steps: int = option(10, "Denoising steps.", at_least=2, at_most=1000)
    eval_steps: int | None = option(None, "The same in evaluations. Default: task.steps.", at_least=2, at_most=1000)
    guidance: float = option(1.0, "Classifier-free guidance, in sampling and training. 1 is none.", at_least=1)
    negative_prompt: str | None = option(None, "What guidance steers away from. Default: the model's empty prompt.")
    adv_clip: float = option(5.0, "Advantages are limited to this, either way.", above=0)

    @property
    @abstractmethod
    def needs_reference(self) -> bool: ...

    @abstractmethod
    def for_training(self, request: ImageRequest) -> ImageRequest:
        """Add what this algorithm needs of the sampler."""

    @abstractmethod
    def rows(self, group: Group, most: int) -> Iterator[Rows]:
        """Micro-batches of at most `most` rows. Steps that add no gradient may be left out."""

    @abstractmethod
    def terms(self, outputs: dict[str, Tensor], rows: Rows) -> dict[str, Tensor]:
        """For each trained step its "loss", and other values whose means are logged."""

    def before_updates(self, outputs: dict[str, Tensor], rows: Rows) -> dict[str, Tensor]:
        """Signals for `terms` from the weights that a step starts with. Asked only if `remembers_start`."""
        return {}

    @property
    def remembers_start(self) -> bool:
        return False

    def sampling_decay(self, step: int) -> float | None:
        """The share of the sampling weights that stays after `step`. With None, the trained weights sample."""
        return None

    def prepare(self, job: Job) -> Trainer:
        from relax_diffusion.trainer import ImageTrainer

        return ImageTrainer(job, self)

    def preview(self, job: Job) -> Iterator[Preview]:
        rows, limit = PromptRows.read(job.config).all(), PromptLimit(job)
        for row in rows:
            if len(ids := limit.ids(row)) > limit.limit:
                yield Preview(row.place, [], f"over {limit.limit} tokens")
            else:
                yield Preview(row.place, [Sample(ids, np.zeros(len(ids), bool))], "a prompt: its images are trained")

    def evaluate(self, job: Job) -> Report:
        engines, rows, limit = self.engines(job), PromptRows.read(job.config, training=False), PromptLimit(job)
        chosen = limit.kept(rows.held_out or rows.all())
        rewards, orders = RewardParts(job, chosen), self.held_out_orders(job, chosen)
        job.config.run.ranks = 0 if job.demands else 1
        job.launcher.plan(job)
        with closing(Scoring(rewards)) as scoring, closing(GroupSampler(engines.start(job), scoring)) as sampler:
            report = evaluate(sampler, orders, job.ranks, version=0)
        report.metrics["rows/overlong"] = len(limit.overlong)
        return report

    def engines(self, job: Job) -> ImageEngines:
        _refuse_text_settings(job.config)
        engines = job.component("engine", "image_embedded")
        if not isinstance(engines, ImageEngines):
            raise UserError(
                f"engine.name: {job.config.engine['name']} samples text. Use image_embedded or image_workers."
            )
        engines.prepare(job)
        return engines

    def grid(self, job: Job) -> Grid:
        side = _bridge(job).token_pixels(job.model_path)
        for name, pixels in {"height": self.height, "width": self.width}.items():
            if pixels % side:
                raise UserError(f"task.{name} must be a multiple of {side} for this model, not {pixels}.")
        return self.height // side, self.width // side

    def training_orders(self, job: Job, grid: Grid, visits: Sequence[tuple[int, Row]]) -> list[Order]:
        orders = self._orders(job, grid, visits, TRAINING_STREAM, job.config.rollout.group_size, self.steps)
        return [Order(order.visit, order.row, self.for_training(order.request)) for order in orders]

    def held_out_orders(self, job: Job, rows: Sequence[Row]) -> list[Order]:
        visits, steps = list(enumerate(rows)), self.eval_steps or self.steps
        return self._orders(job, self.grid(job), visits, EVALUATION_STREAM, job.config.eval.samples, steps)

    def _orders(
        self, job: Job, grid: Grid, visits: Sequence[tuple[int, Row]], stream: int, images: int, steps: int
    ) -> list[Order]:
        negative = _bridge(job).negative_prompt if self.negative_prompt is None else self.negative_prompt
        orders = []
        for visit, row in visits:
            key = np.random.SeedSequence(job.config.run.seed, spawn_key=(stream, visit))
            seed = int(key.generate_state(1, np.uint64)[0])
            orders.append(
                Order(visit, row, ImageRequest(str(row.prompt), images, seed, grid, steps, self.guidance, negative))
            )
        return orders


def _bridge(job: Job) -> ImageBridge:
    assert isinstance(job.bridge, ImageBridge)
    return job.bridge


def _refuse_text_settings(config: Config) -> None:
    for name in TEXT_SECTIONS:
        if getattr(config, name):
            raise UserError(f"The section {name} is for language models. An image task has its settings under task.")
    if config.data.system_prompt:
        raise UserError("data.system_prompt is for language models. A pipeline has a template of its own.")
    if not (config.reward.get("name") or config.reward.get("parts")):
        raise UserError("reward.name is required: ocr, pickscore, compressibility, http or file.py:function.")
