"""One step of RL for images: hand the engine its weights, sample, score, estimate advantages and update."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from relax_core import UserError
from relax_core.data.order import RowOrder
from relax_core.data.prompts import PromptRows
from relax_core.interfaces.estimator import AdvantageEstimator
from relax_core.interfaces.state import MODEL_PART, SavedState, State
from relax_core.interfaces.task import Report, Trainer
from relax_core.interfaces.weight_sync import WeightSync
from relax_core.job import Job
from relax_core.rewards.advantages import assign_advantages
from relax_core.rewards.parts import RewardParts
from relax_core.rewards.scoring import Scoring
from relax_core.updates import deal_groups, update_metrics
from relax_diffusion.evaluation import evaluate, summarise
from relax_diffusion.groups import Group, GroupSampler
from relax_diffusion.prompts import PromptLimit
from relax_diffusion.replay import Denoising, Rows
from relax_diffusion.task import ImageTask

# Copies of the trained weights: their moving average, and those that sample the batch which is ahead.
AVERAGE, LAGGED = "average", "lagged"

Arrivals = list[Callable[[], Group]]


class ImageTrainer(Trainer):
    def __init__(self, job: Job, task: ImageTask) -> None:
        self._job, self._task, self._config, self._ranks = job, task, job.config, job.ranks
        self._estimator: AdvantageEstimator = job.component("estimator", "grpo")
        self._engines = task.engines(job)
        self._sync: WeightSync = job.component("weight_sync", self._engines.default_sync)
        self._sync.check(self._engines)
        self._check_settings()

        rows = PromptRows.read(job.config)
        self._limit, self._grid, self._backends = PromptLimit(job), task.grid(job), job.backend
        self._prompts = {name: self._limit.kept(source) for name, source in rows.train.items()}
        self._held_out = task.held_out_orders(job, self._limit.kept(rows.held_out))
        self._order = RowOrder(self._prompts, rows.weights, job.config.run.seed, job.config.data.order)
        steps_per_epoch = sum(map(len, self._prompts.values())) / job.config.rollout.prompts_per_step
        job.config.settle(lr=3e-4 if job.config.model.lora.rank else 1e-5, steps_per_epoch=steps_per_epoch, steps=100)
        self._rewards = RewardParts(job, rows.all())
        self._version = 0  # how many steps are trained
        self._ahead: Arrivals | None = None

    def summary(self) -> list[str]:
        training, rewards = sum(map(len, self._prompts.values())), ", ".join(self._rewards.rewards)
        lines = [f"{training} prompts to train on and {len(self._held_out)} held out; reward: {rewards}"]
        if overlong := self._limit.overlong:
            limit = self._limit.limit
            lines.append(f"{len(overlong)} prompts over {limit} tokens are left out; the first is {overlong[0].place}")
        return lines

    @contextmanager
    def started(self) -> Iterator[None]:
        job, task = self._job, self._task
        with (
            closing(Scoring(self._rewards)) as scoring,
            closing(GroupSampler(self._engines.start(job), scoring)) as self._sampler,
        ):
            workload = Denoising(job, self._grid, task.guidance)
            self._policy = self._backends.start_workload(job, workload, reference=task.needs_reference)
            wanted = {AVERAGE: task.sampling_decay(1) is not None, LAGGED: job.config.rollout.staleness}
            self._copies = {
                part: {name: master.detach().clone() for name, master in self._policy.masters().items()}
                for part in wanted
                if wanted[part]
            }
            yield

    def step(self, step: int) -> Report:
        started = time.perf_counter()
        arrivals = self._arrivals(step)
        groups = [arrival() for arrival in arrivals]
        report = summarise([group.record() for group in groups], self._ranks)
        report.metrics["time/rollout"] = time.perf_counter() - started
        members = [member for group in groups for member in group.scored]
        assign_advantages(members, self._estimator, self._rewards.weights, self._ranks)

        lr = self._config.lr_at(step)
        updates = [self._update(*minibatch, lr) for minibatch in self._minibatches(groups)]
        self._version = step
        if (decay := self._task.sampling_decay(step)) is not None:
            for name, master in self._policy.masters().items():
                self._copies[AVERAGE][name].lerp_(master.detach(), 1 - decay)

        report.metrics |= update_metrics(updates, lr)
        report.metrics["staleness/max"] = step - 1 - min(record["version"] for record in report.records)
        return report

    def evaluate(self) -> Report:
        if not self._held_out:
            return Report()
        with self._sampler.engine.paused():
            self._push(self._policy.masters(), self._version)
        return evaluate(self._sampler, self._held_out, self._ranks, self._version)

    def state(self) -> State:
        """Of the batch that is ahead it holds the weights, from which a resumed run samples it again."""
        values = {"version": self._version, "visited": self._order.visited, "copies": list(self._copies)}
        return State({MODEL_PART: self._policy.state(), **self._copies}, values)

    def restore(self, saved: SavedState) -> None:
        self._version, self._order.visited = saved.values["version"], saved.values["visited"]
        self._policy.restore(partial(saved.read, MODEL_PART))
        for part, tensors in self._copies.items():
            if part in saved.values["copies"]:
                saved.read(part, tensors)
            else:  # The saved run had no staleness.
                self._catch_up()

    def export(self, folder: Path) -> None:
        self._policy.export(folder)

    def _arrivals(self, step: int) -> Arrivals:
        """This rank's groups. With staleness, the next step's start now, from the weights that this one trains."""
        count = self._config.rollout.prompts_per_step
        visits = range(self._order.visited, self._order.visited + count)
        self._order.visited = visits.stop
        if (lagged := self._copies.get(LAGGED)) is None:
            return self._submit(visits, step, self._newest, step - 1)
        arrivals = self._submit(visits, step, lagged, max(step - 2, 0)) if self._ahead is None else self._ahead
        self._catch_up()
        following = range(visits.stop, visits.stop + count)
        self._ahead = self._submit(following, step + 1, lagged, step - 1) if step < self._config.steps else None
        return arrivals

    @property
    def _newest(self) -> Mapping[str, Tensor]:
        return self._copies.get(AVERAGE) or self._policy.masters()

    def _catch_up(self) -> None:
        with self._sampler.engine.paused():  # The engine may be reading these very tensors.
            for name, tensor in self._newest.items():
                self._copies[LAGGED][name].copy_(tensor.detach())

    def _submit(self, visits: range, step: int, masters: Mapping[str, Tensor], version: int) -> Arrivals:
        with self._sampler.engine.paused():
            self._push(masters, version)
        own = self._ranks.share(list(zip(visits, self._order.at(visits), strict=True)))
        return self._sampler.submit(self._task.training_orders(self._job, self._grid, own), step, version)

    def _push(self, masters: Mapping[str, Tensor], version: int) -> None:
        with self._policy.giving(masters):
            self._sync.push(self._sync.source(self._policy), self._sampler.engine, version)

    def _minibatches(self, groups: Sequence[Group]) -> list[tuple[Iterable[Rows], int]]:
        """For each update this rank's micro-batches, and how many trained steps they stand for."""
        optim, scored = self._config.optim, {group.order.visit: group for group in groups if group.scored}
        shares = deal_groups(scored, optim.minibatches, self._ranks)
        sizes = [sum(member.sample.steps for group in share for member in group.scored) for share in shares]
        if len(shares) * optim.epochs == 1 or not self._task.remembers_start:
            return [
                (self._rows(share), size)
                for _ in range(optim.epochs)
                for share, size in zip(shares, sizes, strict=True)
            ]
        kept = [list(self._rows(share)) for share in shares]
        self._policy.observe(
            # The first update needs none, unless it comes round again.
            (rows for minibatch in kept[optim.epochs == 1 :] for rows in minibatch),
            lambda outputs, rows: rows.signals.update(self._task.before_updates(outputs, rows)),
            reference=False,
        )
        return [*zip(kept, sizes, strict=True)] * optim.epochs

    def _rows(self, groups: Iterable[Group]) -> Iterator[Rows]:
        for group in groups:
            row_tokens = sum(math.prod(self._grid) + len(text) for text in group.rollout.texts)
            for rows in self._task.rows(group, max(1, self._policy.budget // row_tokens)):
                yield rows.to(self._job.device)

    def _update(self, micro_batches: Iterable[Rows], steps: int, lr: float) -> dict[str, float]:
        """Terms are summed and then divided once, so the split into micro-batches and ranks cannot matter."""
        own: defaultdict[str, Any] = defaultdict(float, steps=steps)

        def objective(outputs: dict[str, Tensor], rows: Rows) -> Tensor:
            terms = self._task.terms(outputs, rows)
            own["replayed"] += len(terms["loss"])
            for name, values in terms.items():
                own[name] += values.detach().sum(dtype=torch.float64)
            return terms["loss"].sum()

        self._policy.accumulate(micro_batches, objective)
        sums = self._ranks.sum({name: float(value) for name, value in own.items()})
        divisor, replayed = sums.pop("steps"), sums.pop("replayed", 1)
        metrics = {"loss": sums.pop("loss", 0.0) / divisor, "grad_norm": self._policy.finish_gradient(1 / divisor)}
        self._policy.apply_gradient(lr)
        return metrics | {name: total / replayed for name, total in sums.items()}

    def _check_settings(self) -> None:
        rollout, estimator = self._config.rollout, self._config.estimator["name"]
        if self._estimator.needs_critic:
            raise UserError(f"estimator.name: {estimator} needs a critic, which an image task does not train.")
        if self._estimator.needs_agent:
            raise UserError(f"estimator.name: {estimator} reads an agent's episodes, which an image task has none of.")
        if rollout.group_size < (least := self._estimator.min_group_size):
            raise UserError(f"rollout.group_size must be at least {least} for the estimator {estimator}.")
        if self._config.optim.minibatches > rollout.prompts_per_step:
            raise UserError(f"optim.minibatches is more than rollout.prompts_per_step ({rollout.prompts_per_step}).")
        if rollout.staleness > 1:
            raise UserError("rollout.staleness is at most 1 for images: that already samples during all of training.")
