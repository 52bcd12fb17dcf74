"""The training loop, and the other things that can be done with a config."""

import time
from pathlib import Path

from relax_core.checkpoints.saver import Saver
from relax_core.config import Config
from relax_core.determinism import seed_step
from relax_core.errors import Stopped
from relax_core.interfaces.task import Report, Trainer
from relax_core.job import Job
from relax_core.progress import Progress
from relax_core.run_folder import RunFolder
from relax_core.stopping import StopRequest, when_slow_to_stop


def train(config: Config) -> Path:
    """Train, or go on with the run that run.dir holds, and return the folder of the final model."""
    job = Job(config)
    trainer = job.task.prepare(job)
    progress = Progress(config.steps, visible=job.ranks.is_first)
    progress.say("\n".join(_summary(job, trainer)))
    with RunFolder(job, progress.say) as folder:
        if folder.finished:
            progress.say("This run is finished already. A larger run.steps takes it further.")
        else:
            with trainer.started():
                folder.begin(trainer)
                _run_steps(job, trainer, folder, progress)
            folder.finish()
    progress.say(f"The trained model is in {folder.model_address}")
    return folder.model


def _run_steps(job: Job, trainer: Trainer, folder: RunFolder, progress: Progress) -> None:
    config = job.config

    def evaluate_after(step: int) -> None:
        seed_step(config.run.seed, step, job.ranks.rank)
        if (report := trainer.evaluate()).metrics:
            folder.write_evaluation(step, report)
            progress.evaluation(step, report.metrics)

    with StopRequest(job.ranks) as stop, Saver(job, folder, trainer) as saver, when_slow_to_stop(saver.rescue):
        for step in range(folder.resumed_step + 1, config.steps + 1):
            if (step - 1) % config.eval.every == 0:
                evaluate_after(step - 1)
            seed_step(config.run.seed, step, job.ranks.rank)
            started = time.perf_counter()
            report = trainer.step(step)
            report.metrics["time/step"] = time.perf_counter() - started
            folder.write_step(step, report)
            progress.step(step, report.metrics)
            saver.after_step(step)
            if signal := stop.agreed():
                saver.save()
                saver.wait()
                progress.say(f"Stopped, and saved step {step}. The same command goes on from there.")
                raise Stopped(signal)
        # First the model, so that nothing that goes wrong in the last evaluation can lose it.
        folder.write_model(trainer)
        evaluate_after(config.steps)


def check(config: Config) -> list[str]:
    """Validate the config, the data and the rewards without loading weights, and describe the run."""
    job = Job(config)
    job.is_check = True
    return _summary(job, job.task.check(job))


def evaluate(config: Config) -> Report:
    """Measure the config's model, without training."""
    job = Job(config)
    return job.task.evaluate(job)


def _summary(job: Job, trainer: Trainer) -> list[str]:
    broken = [f"The plugin {package} is broken and not used: {why}" for package, why in job.registry.broken.items()]
    where = f"{job.ranks.size} x {job.device.type}, {str(job.dtype).removeprefix('torch.')}"
    placement = job.launcher.plan(job)
    length = f"{job.config.steps} steps of {job.config.task['name']}"
    return [f"{job.config.model.path} on {where}, for {length}", *trainer.summary(), *placement, *broken]
