"""Samples each held-out prompt once, and scores it with the rewards that training uses."""

from collections.abc import Iterator, Sequence
from math import comb
from statistics import fmean

from relax_core.builtin.rl.groups import EVALUATION_STREAM, Group, GroupSampler, Sampling
from relax_core.builtin.rl.statistics import summarise
from relax_core.data.prompts import Prompt
from relax_core.interfaces.task import Report
from relax_core.job import Job

MEDIA_PROMPTS_AT_ONCE = 64


def evaluate(job: Job, sampler: GroupSampler, prompts: Sequence[Prompt], version: int) -> Report:
    config, rollout = job.config.eval, job.config.rollout
    temperature = config.temperature
    if temperature is None:
        # A divergence can be estimated only from sampled tokens.
        temperature = rollout.temperature if config.samples > 1 or job.config.teachers else 0.0
    sampling = Sampling(EVALUATION_STREAM, config.samples, temperature, rollout.top_p if temperature else 1.0)
    groups = list(_sampled(job, sampler, job.ranks.share(list(enumerate(prompts))), sampling, version))
    report = summarise(groups, job.ranks, version)

    metrics = {"rows": len(report.records)} | {
        name: value for name, value in report.metrics.items() if not name.startswith("staleness/")
    }
    if "reward/mean" not in metrics:
        return Report(metrics, report.records)
    passes = [
        [reply["reward"] >= config.pass_reward for reply in record["replies"] if reply["reward"] is not None]
        for record in report.records
    ]
    for k in sorted({*(2**power for power in range(config.samples.bit_length())), config.samples}):
        metrics[f"pass@{k}"] = fmean(_pass_at(min(k, len(row)), row) for row in passes if row)
    return Report(metrics, report.records)


def _sampled(
    job: Job, sampler: GroupSampler, visits: Sequence[tuple[int, Prompt]], sampling: Sampling, version: int
) -> Iterator[Group]:
    """Only a few prompts' pixels are in memory at a time."""
    count = MEDIA_PROMPTS_AT_ONCE if job.uses_media else max(len(visits), 1)
    for start in range(0, len(visits), count):
        for group in sampler.submit(visits[start : start + count], sampling, version):
            for sample in (sample for trajectory in group.trajectories for sample in trajectory.samples):
                sample.media = ()
            yield group


def _pass_at(k: int, passed: list[bool]) -> float:
    """The chance that k of these replies, drawn without replacement, hold one that passes."""
    return 1 - comb(passed.count(False), k) / comb(len(passed), k)
