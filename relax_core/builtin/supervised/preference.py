"""Learning from pairs: the chosen reply should get a higher reward than the rejected one."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from relax_core import UserError, option
from relax_core.builtin.supervised.encoding import Encoder, existing_classes
from relax_core.builtin.supervised.splits import Splits
from relax_core.builtin.supervised.task import Outputs, SupervisedTask
from relax_core.config import DataConfig
from relax_core.config_parser import load_config
from relax_core.data.examples import SIDES, Example, read_pair
from relax_core.data.tables import Record
from relax_core.interfaces.task import Report
from relax_core.job import Job
from relax_core.modeling.heads import Head, LogProbHead
from relax_core.run_folder import CONFIG, MODEL
from relax_core.samples import Batch, Sample


@dataclass
class Preference(SupervisedTask):
    """The Bradley-Terry loss. A pair's samples are neighbours in a micro-batch, so their prompt is computed once."""

    @abstractmethod
    def rewards(self, outputs: Outputs, batch: Batch) -> Tensor:
        """One for each sample."""

    def read(self, record: Record, data: DataConfig) -> Example:
        return read_pair(record, data)

    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = self.rewards(outputs, batch).view(-1, 2).unbind(1)
        margins = chosen - rejected
        return {
            "loss": -F.logsigmoid(margins).sum(),
            "count": margins.new_full((), len(margins)),
            "accuracy": (margins > 0).sum(),
            "reward/chosen": chosen.sum(),
            "reward/rejected": rejected.sum(),
        }

    def predictions(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        rewards = self.rewards(outputs, batch).tolist()
        return [{"side": SIDES[index % 2], "reward": reward} for index, reward in enumerate(rewards)]


@dataclass
class Dpo(Preference):
    beta: float = option(0.1, "Larger values keep the model nearer to the one it started from.", above=0)

    default_lr: ClassVar[float] = 1e-6
    needs_reference: ClassVar[bool] = True

    def samples(self, example: Example, encoder: Encoder) -> list[Sample]:
        sides = [encoder.replies(conversation) for conversation in example.conversations]
        if any(len(samples) != 1 for samples in sides):
            raise UserError("the chat template leaves nothing to train of one of its two replies.")
        return [sample for (sample,) in sides]

    def head(self, encoder: Encoder) -> Head:
        return LogProbHead(None)

    def rewards(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.beta * (outputs["logp"] - outputs["reference/logp"]).where(batch.mask, 0).sum(-1)

    def evaluate(self, job: Job) -> Report:
        """Against itself a model has no preference, so the reference is the model that its run started from."""
        folder = Path(job.model_path).absolute()
        if folder.name != MODEL or not (config := folder.parent / CONFIG).is_file():
            raise UserError("DPO measures a model against the one it was trained from. Run `relax eval RUN_FOLDER`.")
        job.reference_path = load_config(config).model.path
        try:
            _ = job.for_reference().model
        except UserError as error:
            raise UserError(f"DPO needs the model that the run started from, which {config} names. {error}") from error
        # The folder holds the merged model, which has no adapters to switch off.
        job.config.model.lora.rank = 0
        return super().evaluate(job)


@dataclass
class RewardModel(Preference):
    def survey(self, splits: Splits, job: Job) -> list[str]:
        if (head := existing_classes(job.model)) and len(head.names) > 1:
            raise UserError(f"model.path: its head gives {len(head.names)} scores, and a reward model gives one.")
        return []

    def samples(self, example: Example, encoder: Encoder) -> list[Sample]:
        return [encoder.whole(conversation) for conversation in example.conversations]

    def head(self, encoder: Encoder) -> Head:
        return encoder.class_head(["reward"], "regression")

    def rewards(self, outputs: Outputs, batch: Batch) -> Tensor:
        return outputs["scores"].flatten()
