"""`relax export`: from a run's final model, or else from its newest checkpoint."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from relax_core.checkpoints.loading import newest_checkpoint
from relax_core.checkpoints.store import CHECKPOINTS
from relax_core.config_parser import load_config
from relax_core.errors import UserError
from relax_core.export.output import replacing_export
from relax_core.interfaces.backend import ADAPTER_FOLDER
from relax_core.interfaces.bridge import Classes, pipeline_parts
from relax_core.interfaces.state import MODEL_PART
from relax_core.job import Job
from relax_core.run_folder import CONFIG, MODEL, STATUS, read_status
from relax_core.storage.runs import readable_run


def export(run: str, out: str, overrides: Sequence[str] = (), *, adapter: bool = False, float32: bool = False) -> str:
    """Write the folder `out`, and say what it came from."""
    if "://" in out:
        raise UserError(f"Export to a local folder. A run whose run.dir is on S3 puts its {MODEL}/ there.")
    folder = readable_run(run, CONFIG, STATUS)
    if not (folder / CONFIG).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {CONFIG}.")
    config = load_config(folder / CONFIG, overrides)
    if adapter and not config.model.lora.rank:
        raise UserError(f"{run} trained all weights, so it has no adapter. Leave out --adapter.")

    # An unfinished run has a model too if it is being taken further, or if its last evaluation failed.
    finished = read_status(folder).get("stage") == "finished"
    has_newer = not finished and any((readable_run(run, CHECKPOINTS) / CHECKPOINTS).glob("step-*"))
    if has_newer or float32 or not (model := readable_run(run, MODEL) / MODEL).is_dir():
        step = _from_checkpoint(run, Job(config), Path(out).expanduser(), adapter=adapter, float32=float32)
        return f"the checkpoint of step {step}"
    with replacing_export(Path(out).expanduser()) as unfinished:
        for path in (model / ADAPTER_FOLDER if adapter else model).iterdir():
            if path.is_file():
                shutil.copyfile(path, unfinished / path.name)
        for part in () if adapter else pipeline_parts(model):
            shutil.copytree(part, unfinished / part.name)
    return "the final model"


def _from_checkpoint(run: str, job: Job, out: Path, *, adapter: bool, float32: bool) -> int:
    """Needs neither the data nor a device, and reads no optimizer state."""
    if job.ranks.size > 1:
        raise UserError("Run `relax export` as one process, whatever the number of ranks that trained.")
    checkpoint = newest_checkpoint(readable_run(run, CHECKPOINTS), job)
    if incomplete := checkpoint.reader.incomplete():
        raise UserError(f"{checkpoint.path} lacks a part of {incomplete[0]}.")

    def read(name: str) -> Tensor:
        if (key := f"{MODEL_PART}/{name}") not in checkpoint.shapes:
            raise UserError(f"{checkpoint.path} holds no {name}, which these settings would have trained.")
        checkpoint.reader.load({key: (tensor := torch.empty(checkpoint.shapes[key]))})
        return tensor

    form = checkpoint.model
    job.uses_media, job.dtype = form["uses_media"], torch.float32 if float32 else getattr(torch, form["dtype"])
    with replacing_export(out) as unfinished:
        job.classes = classes = form["classes"] and Classes(**form["classes"])
        model = job.bridge.load_classifier(job.model_path, classes) if classes else job.load_model()
        job.component("backend", job.default_backend).export_saved(job, model, read, unfinished, adapter=adapter)
        if not adapter:
            job.model.save_tokenizer(unfinished)
    return checkpoint.step
