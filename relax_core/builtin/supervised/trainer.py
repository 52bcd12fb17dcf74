"""One step of supervised training: take the next parcel, and update."""

from __future__ import annotations

import math
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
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
from relax_core.data.order import RowOrder
from relax_core.interfaces.backend import BackendFactory
from relax_core.interfaces.state import MODEL_PART, SavedState, State
from relax_core.interfaces.task import Preview, Report, Trainer
from relax_core.job import Job
from relax_core.samples import Batch, Sample

if TYPE_CHECKING:
    from relax_core.builtin.supervised.task import SupervisedTask

LORA_LR_FACTOR = 10


class SupervisedTrainer(Trainer):
    def __init__(self, task: SupervisedTask, job: Job, *, training: bool = True, reads_all: bool = False) -> None:
        self._task, self._job, self._ranks = task, job, job.ranks
        self._backends: BackendFactory = job.component("backend", job.default_backend)
        self._splits = splits = Splits(job.config, training=training)
        self._lines = task.survey(splits, job)
        self._rows, self._writer = _row_encoder(task, splits, job), task.reply_writer(job)
        self._held_out = splits.held_out or ([] if training else list(splits.all()))
        job.uses_media = may_have_media(self._rows)
        self._found = found = tokenise_rows(self._rows, reads_all=reads_all)
        if not found.kept:
            raise UserError(
                f"All {found.rows} rows that were read are over {self._rows.limit} tokens (task.max_tokens), "
                f"so nothing would be trained. The first is {found.first_overlong}."
            )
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
        for address in splits.all():
            for row in rows.encode([address]):
                yield Preview(row.place, row.samples, f"over {rows.limit} tokens" if row.overlong else "")

    def summary(self) -> list[str]:
        found, splits = self._found, self._splits
        read = "all" if found.rows == sum(map(len, splits.files())) else "the first"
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
        return terms["loss"]

    def _means(self, sums: Counter[str]) -> tuple[dict[str, float], float]:
        totals = self._ranks.sum({name: float(value) for name, value in sums.items()})
        count = totals.pop("count", 0)
        means = {name: total / count for name, total in totals.items()}
        return (means | self._task.derived(means) if count else {"loss": math.nan}), count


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
