"""Reads the section `judges`."""

from collections.abc import Collection

from relax_core import UserError
from relax_core.job import Job
from relax_core.served import ServedModel, read_served
from relax_genrm.judge import Judge, JudgeFactory, JudgeSettings
from relax_genrm.token_judge import TokenJudge

DEFAULT = "__default__"


def read_judges(job: Job) -> dict[str, JudgeSettings]:
    if not (judges := read_served(job, "judges", JudgeSettings)):
        raise UserError("the config has no judges. Set judges.NAME.model, with a name of your choice.")
    return judges


def default_name(names: Collection[str]) -> str | None:
    """The judge of whoever names none."""
    return next(iter(names)) if len(names) == 1 else DEFAULT if DEFAULT in names else None


def build_judge(job: Job, name: str, settings: JudgeSettings) -> Judge:
    model = ServedModel(job, settings, f"judges.{name}")
    with model.named():
        return (model.engines.judge if isinstance(model.engines, JudgeFactory) else TokenJudge)(model, settings)
