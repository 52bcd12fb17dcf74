"""One step of supervised training: take the next parcel, and update."""

from __future__ import annotations

import math
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from torch import Tensor

from relax_core import UserError
from relax_core.builtin.supervised.encoding import Encoder
from relax_core.builtin.supervised.feed import Epochs, Parcels, feed, read_through
from relax_core.builtin.supervised.rows import Parcel, RowEncoder
from relax_core.builtin.supervised.splits import Address, Splits
from relax_core.builtin.supervised.survey import may_have_media, tokenise_rows
from relax_core.config import Config
from relax_core.data.order import RowOrder
from relax_core.interfaces.state import MODEL_PART, SavedState, State
from relax_core.interfaces.task import Preview, Report, Trainer
from relax_core.job import Job
from relax_core.modeling.mtp import MtpLoss
from relax_core.samples import Batch, Sample

if TYPE_CHECKING:
    from relax_core.builtin.supervised.task import SupervisedTask

LORA_LR_FACTOR = 10
# The sections and keys that only reinforcement learning reads, with what a user who sets one may have meant.
RL_SETTINGS = {
    "optim.epochs": "run.epochs",
    "rollout.prompts_per_step": "task.batch_size",
    "rollout.max_tokens": "task.max_tokens",
    "data.max_prompt_tokens": "task.max_tokens",
    **dict.fromkeys(("optim.minibatches", "eval.samples", "eval.temperature", "eval.pass_reward")),
    **dict.fromkeys(("rollout", "reward", "estimator", "loss", "filter", "critic", "teachers", "judges", "agent")),
}


class SupervisedTrainer(Trainer):
    def __init__(self, task: SupervisedTask, job: Job, *, training: bool = True, reads_all: bool = False) -> None:
        self._task, self._job, self._ranks = task, job, job.ranks
        if training:
            _refuse_rl_settings(job.config)
        if job.config.model.mtp.depths and not task.counts_tokens:
            raise UserError(f"model.mtp.depths is for the tasks sft and rl, not for {job.config.task['name']}.")
        self._backends, self._mtp = job.backend, MtpLoss(job.config.model.mtp)
        self._splits = splits = Splits(job.config, training=training)
        self._lines = task.survey(splits, job)
        self._rows = _row_encoder(task, splits, job)
        self._held_out = splits.held_out or ([] if training else list(splits.all()))
        job.uses_media = may_have_media(self._rows)
        self._writer = task.reply_writer(job)
        self._found = tokenise_rows(self._rows, reads_all=reads_all)
        order = RowOrder(splits.train, splits.weights, job.config.run.seed, job.config.data.order)
        self._epochs = Epochs(order, splits.training_rows, task.batch_size)
        lr = task.default_lr * (LORA_LR_FACTOR if job.config.model.lora.rank else 1)
        job.config.settle(lr=lr, steps_per_epoch=self._epochs.steps)
        spare_cores = (psutil.cpu_count() or 1) // job.ranks.size - 1
        self._workers = (max(0, min(4, spare_cores)) if job.on_gpu else 0) if task.workers is None else task.workers
        self._feed: Generator[Parcel] | None = None

    @staticmethod
    def preview(task: SupervisedTask, job: Job) -> Iterator[Preview]:
        splits = Splits(job.config)
        task.survey(splits, job)
        rows = _row_encoder(task, splits, job)
        set_aside = set(splits.held_out if job.config.eval.holdout else ())
        for address in splits.all():
            for row in rows.encode([address]):
                held_out = address in set_aside or address.source == len(splits.train)
                notes = ["held out"] * held_out + [f"over {rows.limit} tokens"] * row.overlong
                yield Preview(row.place, row.samples, ", ".join(notes))

    def summary(self) -> list[str]:
        found, splits = self._found, self._splits
        read = "all" if found.rows == splits.rows else "the first"
        lines = [
            f"{splits.training_rows} rows to train on, {self._task.batch_size} a step, and "
            f"{len(splits.held_out)} held out",
            f"In {read} {found.rows} rows, {found.trained:,} of {found.tokens:,} tokens have a loss",
        ]
        if found.overlong:
            lines.append(
                f"{found.overlong} of them are over {self._rows.limit} tokens, and {found.rows - found.kept} "
                f"are left out for it; the first is {found.first_overlong}"
            )
        if splits.also_trained:
            lines.append(f"{splits.also_trained} rows of eval.path are in the training data too, so not held out")
        if len(splits.train) > 1:
            visits = self._job.config.steps / self._epochs.steps * splits.training_rows / sum(splits.weights.values())
            passes = (
                f"{visits * splits.weights[name] / len(rows):.2f} over {name}" for name, rows in splits.train.items()
            )
            lines.append(f"By the weights in data.mix, the run's passes are {', '.join(passes)}")
        return lines + self._lines

    @contextmanager
    def started(self) -> Iterator[None]:
        head = self._task.head(self._rows.encoder)
        self._backend = self._backends.start(self._job, head, reference=self._task.needs_reference)
        try:
            yield
        finally:
            if self._feed:
                self._feed.close()

    def step(self, step: int) -> Report:
        started, config, backend = time.perf_counter(), self._job.config, self._backend
        parcels = Parcels(self._rows, self._epochs, backend.packing)
        self._feed = self._feed or feed(parcels, range(step - 1, config.steps), self._workers)
        parcel = next(self._feed)
        waited = time.perf_counter() - started

        sums: Counter[str] = Counter()
        backend.accumulate(parcel.micro_batches, lambda outputs, batch: self._add(sums, outputs, batch))
        counts = self._ranks.sum(_counts(parcel))
        metrics, count = self._means(sums)
        lr, norm = config.lr_at(step), backend.finish_gradient(1 / max(count, 1))
        if count:
            backend.apply_gradient(lr)
        skipped = not (count and math.isfinite(norm))
        update = {"grad_norm": norm, "lr": lr, "epoch": step / self._epochs.steps, "updates/skipped": int(skipped)}
        return Report(metrics | update | counts | {"time/data": waited})

    def evaluate(self) -> Report:
        if not self._held_out:
            return Report()
        sums: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        records: list[tuple[Address, dict[str, Any]]] = []
        to_answer: dict[int, Sample] = {}
        size, packing = self._task.batch_size, self._backend.packing
        with read_through(self._rows, self._held_out, size, packing, self._workers) as parcels:
            for parcel in parcels:
                predicted = self._predict(parcel, sums)
                counts.update(_counts(parcel))
                for row in parcel.rows:
                    records += [(row.address, {"row": row.place} | predicted[id(sample)]) for sample in row.samples]
                    if self._writer and row.samples:
                        to_answer[len(records) - 1] = row.samples[-1]
        if self._writer:
            for index, reply in zip(to_answer, self._writer.write([*to_answer.values()], self._backend), strict=True):
                records[index][1].update(reply)
        records = sorted(self._ranks.gather(records), key=lambda record: record[0])
        return Report(self._means(sums)[0] | self._ranks.sum(counts), [record for _, record in records])

    def state(self) -> State:
        return State({MODEL_PART: self._backend.state()})

    def restore(self, saved: SavedState) -> None:
        self._backend.restore(partial(saved.read, MODEL_PART))

    def export(self, folder: Path) -> None:
        self._backend.export(folder)

    def _predict(self, parcel: Parcel, sums: Counter[str]) -> dict[int, dict[str, Any]]:
        predicted: dict[int, dict[str, Any]] = {}

        def observe(outputs: dict[str, Tensor], batch: Batch) -> None:
            self._add(sums, outputs, batch)
            predicted.update(zip(map(id, batch.samples), self._task.predictions(outputs, batch), strict=True))

        self._backend.observe(parcel.micro_batches, observe)
        return predicted

    def _add(self, sums: Counter[str], outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        terms = self._task.sums(outputs, batch)
        sums.update({name: value.detach().double() for name, value in terms.items()})
        return terms["loss"] + self._mtp(outputs, batch)

    def _means(self, sums: Counter[str]) -> tuple[dict[str, float], float]:
        totals = self._ranks.sum({name: float(value) for name, value in sums.items()})
        count = totals.pop("count", 0)
        means = {name: total / count for name, total in totals.items()} | self._mtp.means(self._ranks)
        return (means | self._task.derived(means) if count else {"loss": math.nan}), count


def _refuse_rl_settings(config: Config) -> None:
    defaults = asdict(Config())
    for section, values in asdict(config).items():
        for name, value in values.items():
            key = f"{section}.{name}"
            if (key in RL_SETTINGS or section in RL_SETTINGS) and value != defaults[section].get(name):
                advice = f"Did you mean {meant}?" if (meant := RL_SETTINGS.get(key)) else "Leave it out."
                raise UserError(f"{key} is for task.name=rl, and {config.task['name']} would ignore it. {advice}")


def _row_encoder(task: SupervisedTask, splits: Splits, job: Job) -> RowEncoder:
    context = job.model.context_length or sys.maxsize
    if task.max_tokens and task.max_tokens > context:
        raise UserError(f"task.max_tokens is more than the model's context of {context} tokens.")
    encoder = Encoder(job.model, job.dialect, job.config.data.chat_template)
    return RowEncoder(task, splits, encoder, task.max_tokens or context, job.ranks)


def _counts(parcel: Parcel) -> dict[str, float]:
    samples = [sample for row in parcel.rows for sample in row.samples]
    return {
        "rows/overlong": sum(row.overlong for row in parcel.rows),
        "rows/left_out": sum(not row.samples for row in parcel.rows),
        "tokens/total": sum(len(sample.ids) for sample in samples),
        "tokens/trained": sum(sample.steps for sample in samples),
    }
