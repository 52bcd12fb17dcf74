"""PickScore: a CLIP model tuned on people's choices between images. It runs on the trainer's device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import AutoProcessor, CLIPModel

from relax_core import UserError, option
from relax_core.interfaces.bridge import read_model_config
from relax_core.interfaces.reward import ModelReward, Reply, Resource, Score
from relax_core.job import Job
from relax_core.modeling.pretrained import load_network
from relax_diffusion.rewards import image_of


@dataclass
class PickScore(ModelReward):
    reads = ("images",)

    path: str = option("yuvalkirstain/PickScore_v1", "A CLIP checkpoint with its processor: a folder or a hub name.")

    def prepare(self, job: Job, resources: dict[str, Resource]) -> None:
        try:
            model_type = read_model_config(self.path).get("model_type")
        except UserError as error:
            raise UserError(str(error).removeprefix("model.")) from error
        if model_type != "clip":
            raise UserError(f"path: {self.path} is not a CLIP model.")
        self._processor = AutoProcessor.from_pretrained(self.path, trust_remote_code=False)
        self._device, self._lock = job.device, threading.Lock()
        resources[f"pickscore {len(resources)}"] = self

    @contextmanager
    def started(self) -> Iterator[None]:
        self._model = load_network(CLIPModel, self.path)[0].to(self._device)
        try:
            yield
        finally:
            del self._model

    @torch.no_grad()
    def score(self, replies: Sequence[Reply]) -> list[Score]:
        with self._lock:  # One group's activations at a time. Nor can threads share a tokenizer that truncates.
            inputs = self._processor(
                text=[replies[0].row.prompt], images=list(map(image_of, replies)), return_tensors="pt",
                truncation=True, max_length=self._model.config.text_config.max_position_embeddings,
            )  # fmt: skip
            return self._model(**inputs.to(self._device)).logits_per_text[0].tolist()
