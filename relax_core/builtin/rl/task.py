"""One step of RL: sample, score, estimate advantages, update, and hand the weights to the engine."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from relax_core import UserError
from relax_core.builtin.handover import Handover
from relax_core.builtin.rl.episodes import EpisodeSampler
from relax_core.builtin.rl.evaluation import evaluate
from relax_core.builtin.rl.groups import Group, GroupSampler
from relax_core.builtin.rl.objectives import CriticUpdate, PolicyUpdate
from relax_core.builtin.rl.rollouts import Rollouts
from relax_core.builtin.rl.statistics import summarise
from relax_core.builtin.rl.teachers import Teachers
from relax_core.data.order import RowOrder
from relax_core.data.prompts import PromptEncoder, PromptRows
from relax_core.data.rows import Row
from relax_core.interfaces.agent import Agent
from relax_core.interfaces.backend import Backend
from relax_core.interfaces.engine import Engine, EngineFactory
from relax_core.interfaces.estimator import AdvantageEstimator
from relax_core.interfaces.filter import GroupFilter
from relax_core.interfaces.loss import PolicyLoss
from relax_core.interfaces.state import MODEL_PART, SavedState, State
from relax_core.interfaces.task import Preview, Report, Task, Trainer
from relax_core.job import Job
from relax_core.modeling.heads import LogProbHead, ValueHead
from relax_core.rewards.advantages import assign_advantages
from relax_core.rewards.parts import RewardParts
from relax_core.rewards.scoring import Scoring
from relax_core.samples import Sample
from relax_core.trajectory import Trajectory
from relax_core.updates import deal_groups, update_metrics

Minibatch = Iterable[Sequence[Trajectory]]


class RlTask(Task):
    def prepare(self, job: Job) -> Trainer:
        return RlTrainer(job)

    def preview(self, job: Job) -> Iterator[Preview]:
        rows, encoder = PromptRows.read(job.config).all(), PromptEncoder(job.config, job.model)
        prompts = {id(prompt.row): prompt.ids for prompt in encoder.encode(rows)}
        for row in rows:
            if (ids := prompts.get(id(row))) is None:
                yield Preview(row.place, [], f"over {encoder.limit} tokens")
            else:
                yield Preview(row.place, [Sample(ids, np.zeros(len(ids), bool))], "a prompt: its replies are trained")

    def evaluate(self, job: Job) -> Report:
        factory: EngineFactory = job.component("engine", "embedded")
        factory.prepare(job)
        rows = PromptRows.read(job.config, training=False)
        chosen = rows.held_out or rows.all()
        rewards, encoder = RewardParts(job, chosen), PromptEncoder(job.config, job.model)
        prompts = encoder.encode(chosen)
        play = _Play(job, chosen, encoder, factory)
        teachers = Teachers(job, prompts, play.episode_length)
        # This process keeps one GPU for its embedded models. Colocated servers need all that the ranks had.
        job.config.run.ranks = 0 if any(demand.colocated for demand in job.demands.values()) else 1
        job.launcher.plan(job)
        with closing(Scoring(rewards, [teachers])) as scoring:
            engine = factory.start(job, play.max_length)
            with closing(play.sampler(engine, scoring, teachers)) as sampler:
                report = evaluate(job, sampler, prompts, version=0)
        return Report(report.metrics | {"rows/overlong": len(encoder.overlong)}, report.records)


class _Play:
    """Whether a row gets single replies or an agent's episodes, and what either needs of the engine."""

    def __init__(self, job: Job, rows: Sequence[Row], encoder: PromptEncoder, engines: EngineFactory) -> None:
        self._job = job
        job.uses_media = encoder.found_media
        self._agent: Agent | None = job.component("agent", "conversation" if job.config.agent else None)
        self.episode_length = self._agent.prepare(job, rows) if self._agent else 0
        if 0 < self.episode_length <= encoder.longest:
            raise UserError(
                f"A prompt has {encoder.longest} tokens, but the agent's context holds {self.episode_length}. "
                "Raise its limit, or set data.max_prompt_tokens to leave such rows out."
            )
        self.max_length = self.episode_length or encoder.longest + job.config.rollout.max_tokens
        if job.uses_media and not engines.reads_media:
            raise UserError(f"The prompts have media, but the engine {job.config.engine['name']} reads only text.")

    def sampler(self, engine: Engine, scoring: Scoring, teachers: Teachers) -> GroupSampler:
        if self._agent:
            return EpisodeSampler(self._job, engine, scoring, teachers, self._agent)
        return GroupSampler(self._job, engine, scoring, teachers)


class RlTrainer(Trainer):
    def __init__(self, job: Job) -> None:
        self._job, self._config, self._ranks = job, job.config, job.ranks
        self._estimator: AdvantageEstimator = job.component("estimator", "grpo")
        self._loss: PolicyLoss = job.component("loss", "ppo")
        self._filter: GroupFilter | None = job.component("filter")
        if self._estimator.needs_agent and not job.config.agent:
            raise UserError(f"estimator.name={job.config.estimator['name']} reads episodes. Set agent.environments.")
        job.replays_routing = job.config.model.replay_routing and job.model.experts is not None
        self._backends = job.backend
        self._handover = Handover(job)
        self._engines = self._handover.engines

        rows = PromptRows.read(job.config)
        self._encoder = PromptEncoder(job.config, job.model)
        self._prompts = {name: self._encoder.encode(source) for name, source in rows.train.items()}
        self._held_out = self._encoder.encode(rows.held_out)
        self._play = _Play(job, rows.all(), self._encoder, self._engines)
        self._engines.check_length(self._play.max_length)
        self._order = RowOrder(self._prompts, rows.weights, job.config.run.seed, job.config.data.order)
        steps_per_epoch = sum(map(len, self._prompts.values())) / job.config.rollout.prompts_per_step
        job.config.settle(lr=1e-5 if job.config.model.lora.rank else 1e-6, steps_per_epoch=steps_per_epoch, steps=100)
        self._rewards = RewardParts(job, rows.all())
        self._teachers = Teachers(job, [*chain(*self._prompts.values()), *self._held_out], self._play.episode_length)
        self._check_sizes()
        if self._filter:
            self._filter.check(self._rewards.weights.keys())
        self._stop_ids = job.stop_ids
        self._version = 0

        overlap = job.on_gpu if job.config.rollout.overlap is None else job.config.rollout.overlap
        self._updates_once = job.config.optim.minibatches * job.config.optim.epochs == 1
        needs_whole_step = self._filter or self._estimator.needs_critic or not self._estimator.per_group
        self._streams = overlap and self._updates_once and not needs_whole_step

    def summary(self) -> list[str]:
        training = sum(map(len, self._prompts.values()))
        lines = [f"{training} prompts to train on and {len(self._held_out)} held out; reward: "]
        lines[0] += ", ".join(self._rewards.weights) or "none"
        lines += self._teachers.summary()
        if overlong := self._encoder.overlong:
            limit = self._encoder.limit
            lines.append(f"{len(overlong)} prompts over {limit} tokens are left out; the first is {overlong[0].place}")
        if not self._stop_ids:
            lines.append("The model has no end token, so every reply runs to rollout.max_tokens")
        return lines

    @contextmanager
    def started(self) -> Iterator[None]:
        job, rollout, loss = self._job, self._config.rollout, self._loss
        with closing(Scoring(self._rewards, [self._teachers])) as scoring, ExitStack() as stack:
            self._handover.offload()
            head = LogProbHead(
                job.model.vocab_size, rollout.temperature, rollout.top_p, entropy=bool(loss.entropy_coef)
            )
            self._policy = self._backends.start(job, head, reference=bool(loss.kl_coef))
            self._critic = self._backends.start(job, ValueHead()) if self._estimator.needs_critic else None
            with self._handover.sampling(self._parts().values()):
                self._engine = self._engines.start(job, self._play.max_length)
                self._sampler = stack.enter_context(closing(self._play.sampler(self._engine, scoring, self._teachers)))
                with self._engine.paused():
                    self._handover.push(self._policy, self._engine, self._version)
            self._rollouts = Rollouts(job, self._sampler, self._order)
            yield

    def step(self, step: int) -> Report:
        started = self._sampled_at = time.perf_counter()
        sampled: list[Group] = []
        arriving = self._rollouts.for_step(step)
        if self._streams and not self._handover.takes_turns:
            minibatches: list[Minibatch] = [self._as_they_arrive(arriving, sampled)]
        else:
            with self._handover.sampling(self._parts().values()):
                sampled = kept = list(arriving)
                if self._filter:
                    kept, sampled = self._rollouts.refilled(sampled, self._filter, step)
            self._sampled_at = time.perf_counter()
            minibatches = self._all_at_once(kept)

        lr, critic_lr = self._config.lr_at(step), self._config.lr_at(step, self._config.critic.lr)
        updates: list[dict[str, float]] = []
        for minibatch in minibatches:
            updates.append(
                PolicyUpdate(self._loss, self._config.model.mtp).backpropagate(self._policy, minibatch, self._ranks)
            )
            if len(updates) == 1:
                report = summarise(sampled, self._ranks, self._version)
            if self._critic:
                updates[-1] |= self._update_critic(self._critic, minibatch, critic_lr)
            with self._sampler.engine_paused():
                self._policy.apply_gradient(lr)
                if len(updates) == len(minibatches):
                    self._version = step
                    self._handover.push(self._policy, self._engine, self._version)

        report.metrics |= update_metrics(updates, lr) | {"time/rollout": self._sampled_at - started}
        if self._filter:
            report.metrics["groups/kept"] = self._ranks.sum({"kept": len(kept)})["kept"]
            report.metrics["groups/sampled"] = len(report.records)
        return report

    def evaluate(self) -> Report:
        if not self._held_out:
            return Report()
        with self._handover.sampling(self._parts().values()):
            return evaluate(self._job, self._sampler, self._held_out, self._version)

    def state(self) -> State:
        tensors = {part: backend.state() for part, backend in self._parts().items()}
        return State(tensors, {"version": self._version, "rollouts": self._rollouts.state()})

    def restore(self, saved: SavedState) -> None:
        self._version = saved.values["version"]
        with self._engine.paused():
            for part, backend in self._parts().items():
                backend.restore(partial(saved.read, part))
            self._handover.push(self._policy, self._engine, self._version)
        self._rollouts.restore(saved.values["rollouts"])

    def export(self, folder: Path) -> None:
        self._policy.export(folder)

    def _parts(self) -> dict[str, Backend]:
        return {MODEL_PART: self._policy} | ({"critic": self._critic} if self._critic else {})

    def _as_they_arrive(self, groups: Iterable[Group], seen: list[Group]) -> Iterator[list[Trajectory]]:
        for group in groups:
            self._sampled_at = time.perf_counter()
            seen.append(group)
            if group.visit not in assign_advantages(group.scored, self._estimator, self._rewards.weights, self._ranks):
                yield group.scored

    def _all_at_once(self, groups: list[Group]) -> list[Minibatch]:
        scored = {group.visit: group.scored for group in sorted(groups, key=lambda group: group.visit) if group.scored}
        samples = [[sample for t in group for sample in t.samples] for group in scored.values()]
        old_policy = None if self._updates_once else self._policy
        for backend, output in ((self._critic, "value"), (old_policy, "logp")):
            if backend:
                predictions = iter(backend.predict(samples, output))
                for sample in (sample for group in samples for sample in group):
                    sample.signals[f"old_{output}"] = next(predictions)
        trajectories = [trajectory for group in scored.values() for trajectory in group]
        dropped = assign_advantages(trajectories, self._estimator, self._rewards.weights, self._ranks)
        scored = {visit: group for visit, group in scored.items() if visit not in dropped}
        minibatches = deal_groups(scored, self._config.optim.minibatches, self._ranks)
        return [*minibatches] * self._config.optim.epochs

    def _update_critic(self, critic: Backend, minibatch: Minibatch, lr: float) -> dict[str, float]:
        metrics = CriticUpdate(self._loss, self._config.critic.clip).backpropagate(critic, minibatch, self._ranks)
        critic.apply_gradient(lr)
        return {f"critic/{name}": value for name, value in metrics.items()}

    def _check_sizes(self) -> None:
        rollout, optim = self._config.rollout, self._config.optim
        is_rewarded = self._rewards.rewards or not self._config.teachers
        if is_rewarded and rollout.group_size < self._estimator.min_group_size:
            raise UserError(
                f"rollout.group_size must be at least {self._estimator.min_group_size} for the estimator "
                f"{self._config.estimator['name']}, which compares the replies to a prompt."
            )
        if optim.minibatches > rollout.prompts_per_step:
            raise UserError(f"optim.minibatches is more than rollout.prompts_per_step ({rollout.prompts_per_step}).")
