"""Reads a run's weights without resuming it."""

import sys
from pathlib import Path

from relax_core.checkpoints.identity import MODEL_KEY, model_hash
from relax_core.checkpoints.store import Checkpoint, CheckpointStore
from relax_core.errors import UserError
from relax_core.job import Job


def newest_checkpoint(run: Path, job: Job) -> Checkpoint:
    """The newest whole checkpoint of a run on the job's base model. Nothing is written or locked."""

    def say(line: str) -> None:
        if job.ranks.is_first:
            print(line, file=sys.stderr)

    if not (checkpoint := CheckpointStore(run, job.ranks).newest(say)):
        raise UserError(f"{run} holds no checkpoint.")
    if checkpoint.identity["contents"][MODEL_KEY] != job.ranks.on_first(lambda: model_hash(job.model_path)):
        raise UserError(f"{MODEL_KEY}: {job.config.model.path} is not the base model that {run} started from.")
    return checkpoint
