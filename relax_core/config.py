"""The settings that the core owns. A component's own settings stand beside its code."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relax_core.errors import UserError
from relax_core.options import option

# The share of the learning rate that is left at a given share of the run.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1.0 + math.cos(math.pi * done)) / 2,
}


@dataclass
class RunConfig:
    dir: str = option("runs/default", "Folder, local or s3://, for the run's config, metrics, rollouts and model.")
    steps: int | None = option(None, "Training steps. Default: 100 in RL, else one pass over the data.", at_least=1)
    epochs: float | None = option(None, "Passes over the data, in place of run.steps.", above=0)
    seed: int = option(0, "Seeds the data order, sampling and new weights.", at_least=0, at_most=2**63 - 1)
    deterministic: bool | None = option(
        None, "Repeat bit for bit, at some cost on GPU and in async runs. Default: on CPU, and not on GPU."
    )
    ranks: int | None = option(None, "Start this many processes here, and start them again if one fails.", at_least=1)
    timeout: float = option(1800.0, "A rank that keeps the others waiting for this many seconds has hung.", above=0)


@dataclass
class CheckpointConfig:
    every: int | None = option(
        None, "Steps between checkpoints; 0 saves only a run that is stopped. Default: five minutes' worth.", at_least=0
    )
    keep: int = option(2, "How many of the newest checkpoints stay.", at_least=1)
    accept: list[str] = option([], "Keys, such as optim.lr, that may differ from those of the run being resumed.")


@dataclass
class LoraConfig:
    rank: int = option(0, "Adapter rank; 0 trains all weights.", at_least=0)
    alpha: float | None = option(None, "Adapters are scaled by alpha / rank. Default: twice the rank.", above=0)
    targets: list[str] = option([], "Names of the layers to adapt. Default: every linear layer of the blocks.")

    @property
    def scaled_alpha(self) -> float:
        return self.alpha or 2 * self.rank


@dataclass
class MtpConfig:
    depths: int = option(0, "Multi-token prediction: how many tokens past the next one.", at_least=0, at_most=16)
    weight: float = option(0.1, "Multiplies the mean of the depths' losses.", above=0)
    repeat: bool = option(False, "One layer serves every depth.")
    detach_embedding: bool = option(False, "The depths' loss does not reach the embedding of their input tokens.")
    detach_backbone: bool = option(False, "The depths' loss does not reach the model's own layers.")
    detach_head: bool = option(False, "The depths' loss does not reach the output layer.")
    alone: bool = option(False, "Train only the depths' layers, and leave the model as it is.")


@dataclass
class ModelConfig:
    path: str = option("???", "A checkpoint folder, local or s3://, or a model's name on the Hugging Face hub.")
    dtype: str | None = option(
        None, "Compute precision. Default: bfloat16 on GPU, float32 on CPU.", choices=("float32", "bfloat16")
    )
    compile: bool = option(True, "Compile the model's blocks on GPU.")
    replay_routing: bool = option(True, "In RL, train a mixture of experts through the experts that the sampler chose.")
    lora: LoraConfig = field(default_factory=LoraConfig)
    mtp: MtpConfig = field(default_factory=MtpConfig)


@dataclass
class SourceConfig:
    path: str = option("???", "As data.path.")
    weight: float = option(1.0, "This file's share of the prompts, relative to the others.", above=0)
    prompt_key: str | None = option(None, "Default: data.prompt_key.")
    label_key: str | None = option(None, "Default: data.label_key.")


@dataclass
class DataConfig:
    path: str | None = option(None, "A JSONL, JSON, Parquet or CSV file, a glob or a hub dataset; @[a:b] slices it.")
    mix: dict[str, SourceConfig] = option({}, "Several named files with weights, in place of data.path.")
    prompt_key: str | None = option(None, "Column with a string or messages. Dots reach into objects. Default: found.")
    label_key: str | None = option(None, "Column with the answer. Default: found.")
    order: str = option("shuffled", "The order of rows in each pass.", choices=("shuffled", "file", "ms-swift"))
    system_prompt: str | None = option(None, "Put before every prompt that has no system message.")
    chat_template: bool = option(True, "Send a string prompt as a user message, if the model has a chat template.")
    template_kwargs: dict[str, Any] = option({}, "Passed to the chat template, such as enable_thinking.")
    max_prompt_tokens: int | None = option(
        None, "Longer prompts are left out and counted. Default: what the model's context allows.", at_least=1
    )
    min_pixels: int | None = option(None, "Smaller images and frames are scaled up. Default: the model's.", at_least=1)
    max_pixels: int | None = option(None, "Larger ones are scaled down. Default: the model's.", at_least=1)


@dataclass
class RolloutConfig:
    prompts_per_step: int = option(8, "Prompts in a step, over all ranks.", at_least=1)
    group_size: int = option(8, "Replies to each prompt.", at_least=1)
    max_tokens: int = option(256, "A reply is cut off at this length.", at_least=1)
    temperature: float = option(1.0, "Sampling temperature; the trainer uses it too.", above=0)
    top_p: float = option(1.0, "Nucleus sampling; the trainer uses it too.", above=0, at_most=1)
    staleness: int = option(0, "How many steps old a trained token may be; 0 is on-policy.", at_least=0)
    overlap: bool | None = option(None, "Train on finished groups while the rest are sampled. Default: on GPU.")
    max_refills: int = option(4, "Extra rounds of prompts that may replace the groups a filter drops.", at_least=0)


@dataclass
class RewardSettings:
    parts: dict[str, Any] = option({}, "Several named rewards, in place of reward.name. Their weighted sum counts.")
    timeout: float | None = option(None, "Seconds that one call may take. Default: 15 for math, else 120.", above=0)
    workers: int | None = option(
        None, "Scoring processes on each rank. Default: one a core, and more while rewards wait.", at_least=1
    )


@dataclass
class PartSettings:
    name: str = option("math", "A registered reward, or file.py:function.")
    weight: float = option(1.0, "Multiplies this reward in the sum.")
    sources: list[str] = option([], "Score only rows with one of these as data_source or rm_type. Default: all.")


@dataclass
class OptimConfig:
    lr: float | None = option(None, "AdamW's peak learning rate. Default: the task's.", at_least=0)
    schedule: str = option("constant", "How the rate falls after the warm-up.", choices=SCHEDULES)
    warmup_steps: int = option(0, "Steps over which the rate rises to its peak.", at_least=0)
    beta1: float = option(0.9, "AdamW's decay of the gradient's mean.", at_least=0, at_most=0.999999)
    beta2: float = option(0.999, "AdamW's decay of the gradient's square.", at_least=0, at_most=0.999999)
    weight_decay: float = option(0.0, "AdamW's weight decay.", at_least=0)
    max_grad_norm: float = option(1.0, "The gradient is scaled down to this norm.", above=0)
    minibatches: int = option(1, "Updates that a step's groups are split over.", at_least=1)
    epochs: int = option(1, "Passes over a step's groups.", at_least=1)

    def lr_factor(self, step: int, steps: int) -> float:
        """The share of the peak rate that step `step` of `steps` uses, counting from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return SCHEDULES[self.schedule]((step - 1 - self.warmup_steps) / (steps - self.warmup_steps))


@dataclass
class CriticConfig:
    lr: float = option(1e-5, "The critic's peak learning rate.", at_least=0)
    clip: float = option(0.5, "How far a value may move from the one that the advantage used.", above=0)


@dataclass
class EvalConfig:
    path: str | None = option(None, "A file of held-out rows, with the same columns as the training data.")
    holdout: int = option(0, "Without eval.path: how many prompts to keep out of training.", at_least=0)
    every: int = option(20, "Steps between evaluations, besides those at the start and the end.", at_least=1)
    samples: int = option(1, "Replies to each row: the k of pass@k.", at_least=1)
    temperature: float | None = option(
        None, "Default: 0 for one sample and no teachers, else rollout.temperature.", at_least=0
    )
    pass_reward: float = option(1.0, "The least reward that counts as a pass.")


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    # Other models of the run, each under its name.
    teachers: dict[str, Any] = field(default_factory=dict)
    judges: dict[str, Any] = field(default_factory=dict)

    # Each of these holds a component's `name` and its options.
    launcher: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)
    bridge: dict[str, Any] = field(default_factory=dict)
    dialect: dict[str, Any] = field(default_factory=dict)
    backend: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    weight_sync: dict[str, Any] = field(default_factory=dict)
    agent: dict[str, Any] = field(default_factory=dict)
    reward: dict[str, Any] = field(default_factory=dict)
    filter: dict[str, Any] = field(default_factory=dict)
    estimator: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # By key: the ${oc.env:NAME} that a setting came from, which is stored in place of what may be a secret.
        self.references: dict[tuple[str | int, ...], str] = {}

    def sources(self, *, training: bool = True) -> dict[str, SourceConfig]:
        """The training files by name, each with its columns. An evaluation of eval.path needs none."""
        data = self.data
        if data.path and data.mix:
            raise UserError("Set data.path or data.mix, not both.")
        if self.eval.path and self.eval.holdout:
            raise UserError("Set eval.path or eval.holdout, not both.")
        if self.eval.path and not training:
            return {}
        if not (sources := {"": SourceConfig(data.path)} if data.path else data.mix):
            raise UserError("data.path is required.")
        return {
            name: SourceConfig(s.path, s.weight, s.prompt_key or data.prompt_key, s.label_key or data.label_key)
            for name, s in sources.items()
        }

    def settle(self, *, lr: float, steps_per_epoch: float, steps: int = 0) -> None:
        """Fill in the defaults that depend on the task and its data. With no `steps`, a run is one epoch."""
        run = self.run
        if run.steps and run.epochs:
            raise UserError("Set run.steps or run.epochs, not both.")
        if not run.steps:
            run.steps = steps if steps and not run.epochs else math.ceil((run.epochs or 1) * steps_per_epoch)
        run.epochs = None
        if self.optim.lr is None:
            self.optim.lr = lr

    @property
    def steps(self) -> int:
        assert self.run.steps, "settle() comes first"
        return self.run.steps

    def lr_at(self, step: int, peak: float | None = None) -> float:
        """The learning rate of a step, counting from 1, for `peak` or else optim.lr."""
        peak = self.optim.lr if peak is None else peak
        assert peak is not None, "settle() comes first"
        return peak * self.optim.lr_factor(step, self.steps)
