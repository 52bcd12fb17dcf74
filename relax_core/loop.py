"""The training loop, and the other things that can be done with a config."""

import time
from pathlib import Path

from relax_core.config import Config
from relax_core.interfaces.task import Report, Task, Trainer
from relax_core.job import Job
from relax_core.progress import Progress
from relax_core.run_folder import RunFolder


def train(config: Config) -> Path:
    """Train, and return the folder of the final model."""
    job = Job(config)
    folder = RunFolder(job)
    trainer = _task(job).prepare(job)
    steps = config.steps
    progress = Progress(steps, visible=job.ranks.is_first)
    progress.say("\n".join(_summary(job, trainer)))
    folder.create()

    def evaluate_after(step: int) -> None:
        if (report := trainer.evaluate()).metrics:
            folder.write_evaluation(step, report)
            progress.evaluation(step, report.metrics)

    with trainer.started():
        evaluate_after(0)
        for step in range(1, steps + 1):
            started = time.perf_counter()
            report = trainer.step(step)
            report.metrics["time/step"] = time.perf_counter() - started
            folder.write_step(step, report)
            progress.step(step, report.metrics)
            if step % config.eval.every == 0 and step < steps:
                evaluate_after(step)
        # First the model, so that nothing that goes wrong in the last evaluation can lose it.
        model = folder.write_model(trainer)
        evaluate_after(steps)
    progress.say(f"The trained model is in {model}")
    return model


def check(config: Config) -> list[str]:
    """Validate the config, the data and the rewards without loading weights, and describe the run."""
    job = Job(config)
    return _summary(job, _task(job).check(job))


def evaluate(config: Config) -> Report:
    """Measure the config's model, without training."""
    job = Job(config)
    return _task(job).evaluate(job)


def _task(job: Job) -> Task:
    return job.component("task", "rl")


def _summary(job: Job, trainer: Trainer) -> list[str]:
    broken = [f"The plugin {package} is broken and not used: {why}" for package, why in job.registry.broken.items()]
    where = f"{job.ranks.size} x {job.device.type}, {str(job.dtype).removeprefix('torch.')}"
    return [f"{job.config.model.path} on {where}, for {job.config.steps} steps", *trainer.summary(), *broken]
