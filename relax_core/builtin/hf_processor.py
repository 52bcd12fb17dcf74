"""Runs a transformers processor on one image, video or sound at a time."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import MODEL_MAPPING, PROCESSOR_MAPPING, AutoConfig, ProcessorMixin

from relax_core import UserError
from relax_core.builtin.hf_frames import FramePatches
from relax_core.builtin.hf_pixels import sizing
from relax_core.data import media_files
from relax_core.data.conversation import MEDIA_KINDS
from relax_core.errors import describe
from relax_core.interfaces.bridge import MediaSettings
from relax_core.media import Media, Picture
from relax_core.samples import Ids, Sample

Part = dict[str, Any]

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass
class HfProcessor:
    """It loads the model's files at first use, so a run on text alone never does."""

    path: str
    settings: MediaSettings = field(default_factory=MediaSettings)
    _lengths: dict[Hashable, int] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[type, tuple[str, MediaSettings]]:
        return HfProcessor, (self.path, self.settings)

    def configured(self, settings: MediaSettings) -> "HfProcessor":
        return HfProcessor(self.path, settings)

    def expand(self, sample: Sample, parts: Sequence[Part]) -> Sample:
        if sample.media or not parts:
            return sample
        ids, trained, attached, done, growth = [], [], [], 0, 0
        for part, start, stop in self._placeholders(sample.ids, parts):
            media = self._media(part, sample.ids[start:stop])
            attached.append((start + growth, media))
            ids += [sample.ids[done:start], media.ids]
            trained += [sample.trained[done:start], np.zeros(len(media.ids), bool)]
            done, growth = stop, growth + len(media.ids) - (stop - start)
        ids, trained = [*ids, sample.ids[done:]], [*trained, sample.trained[done:]]
        return replace(sample, ids=np.concatenate(ids), trained=np.concatenate(trained), media=tuple(attached))

    def length(self, ids: Ids, parts: Sequence[Part]) -> int:
        length = len(ids)
        for part, start, stop in self._placeholders(ids, parts):
            if (shape := (stop - start, self._shape(part))) not in self._lengths:
                self._lengths[shape] = len(self._media(part, ids[start:stop]).ids)
            length += self._lengths[shape] - (stop - start)
        return length

    def _placeholders(self, ids: Ids, parts: Sequence[Part]) -> list[tuple[Part, int, int]]:
        for part in parts:
            if part["type"] not in self._tokens:
                hint = " Give the frames as images." if part["type"] == "video" and "image" in self._tokens else ""
                raise UserError(f"The model reads no {part['type']}.{hint}")
        places = np.flatnonzero(np.isin(ids, list(self._tokens.values())))
        if ids[places].tolist() != [self._tokens[part["type"]] for part in parts[: len(places)]]:
            raise UserError("The placeholders that the chat template prints do not match the row's media.")
        # Qwen3-VL's processor rewrites the two tokens around a video.
        frame = [getattr(self._processor, f"vision_{end}_token_id", None) for end in ("start", "end")]
        margins = [int(ids[max(place - 1, 0) : place + 2 : 2].tolist() == frame) for place in places]
        return [
            (p, at - margin, at + 1 + margin) for p, at, margin in zip(parts, places.tolist(), margins, strict=False)
        ]

    def _media(self, part: Part, placeholder: Ids) -> Media:
        processor, inputs = self._processor, self._read(part)
        text = "".join(processor.tokenizer.convert_ids_to_tokens(placeholder.tolist()))
        try:
            output = processor(text=[text], add_special_tokens=False, return_tensors="pt", **inputs)
        except Exception as error:
            raise UserError(f"The model's processor refuses the {part['type']}. {describe(error)}") from error
        tensors = {name: x for name, x in output.items() if name not in TEXT_INPUTS and isinstance(x, torch.Tensor)}
        features = {name: _compact(name, tensor, self.settings.dtype) for name, tensor in tensors.items()}
        ids = output["input_ids"][0].numpy().astype(np.int32)
        digest = hashlib.sha256(ids.data)
        for array in features.values():
            digest.update(array.data)
        slots = np.flatnonzero(ids == self._tokens[part["type"]])
        picture = Picture(part["image"], self._seen_size(inputs, tensors), placeholder) if "images" in inputs else None
        return Media(ids, slots, features, digest.digest(), self._positions(ids, tensors), picture)

    def _seen_size(self, inputs: dict[str, Any], tensors: dict[str, torch.Tensor]) -> media_files.Size:
        """A processor that has other pixel limits makes the same of an image of this size."""
        if "image_grid_thw" not in tensors:
            return inputs["images"][0].size
        _, height, width = (tensors["image_grid_thw"][0] * self._processor.image_processor.patch_size).tolist()
        return width, height

    def _read(self, part: Part) -> dict[str, Any]:
        """The processor's arguments."""
        kind, source = part["type"], part[part["type"]]
        if kind == "audio":
            extractor = self._processor.feature_extractor
            rate, seconds = extractor.sampling_rate, getattr(extractor, "chunk_length", None)
            sound = media_files.read_sound(source, rate, seconds or media_files.MAX_SECONDS)
            return {"audio": [sound], "sampling_rate": rate}
        images = self._processor.image_processor
        if kind == "video":
            size, most = media_files.image_size(source[0]), self._processor.video_processor.max_pixels
            frames = [media_files.read_image(frame).resize(size) for frame in source]
            return {"videos": [frames], **sizing(images, size, self.settings, most).options}
        image = media_files.read_image(source)
        size, options, _ = sizing(images, image.size, self.settings)
        return {"images": [image.resize(size)], **options}

    def _shape(self, part: Part) -> Hashable:
        """Parts of one shape take equally many tokens. Only headers are read."""
        kind, source = part["type"], part[part["type"]]
        if kind == "audio":
            return kind, media_files.sound_seconds(source)
        if kind == "video":
            return kind, tuple(map(media_files.image_size, source))
        return kind, sizing(self._processor.image_processor, media_files.image_size(source), self.settings).shape

    def _positions(self, ids: Ids, tensors: dict[str, torch.Tensor]) -> np.ndarray | None:
        if not self._rope_index:
            return None
        # A token of text after the part shows where the positions go on.
        kinds = torch.tensor([[*self._processor.create_mm_token_type_ids([ids.tolist()])[0], 0]])
        positions, _ = self._rope_index(torch.tensor([[*ids.tolist(), 0]]), mm_token_type_ids=kinds, **tensors)
        return positions[:, 0].numpy()

    @cached_property
    def _config(self) -> Any:
        return AutoConfig.from_pretrained(self.path, trust_remote_code=False)

    @cached_property
    def _rope_index(self) -> Any:
        if not hasattr(architecture := MODEL_MAPPING[type(self._config)], "get_rope_index"):
            return None
        with torch.device("meta"):
            return architecture(self._config).get_rope_index

    @cached_property
    def _tokens(self) -> dict[str, int]:
        """The placeholder of each kind that the model reads."""
        processor = self._processor
        readers = zip(MEDIA_KINDS, ("image_processor", "video_processor", "feature_extractor"), strict=True)
        tokens = {kind: getattr(processor, f"{kind}_token", None) for kind, name in readers if hasattr(processor, name)}
        return {kind: processor.tokenizer.convert_tokens_to_ids(str(token)) for kind, token in tokens.items() if token}

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = without_video(PROCESSOR_MAPPING[type(self._config)]).from_pretrained(self.path)
        except Exception as error:
            raise UserError(f"model.path: the processor of {self.path} does not load. {describe(error)}") from error
        if FramePatches.suits(getattr(processor, "image_processor", None)):
            processor.video_processor = FramePatches(processor.image_processor)
        return processor


class _NoVideo(ProcessorMixin):
    """Lies between a processor and its base class, since some processors require the argument and pass it on."""

    def __init__(self, *args: Any, video_processor: None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(processor_dict | {"video_processor": None}, **kwargs)


def without_video(processor_class: Any) -> Any:
    """A subclass that loads without torchvision."""
    names = [name for name in processor_class.get_attributes() if name != "video_processor"]
    members = {"get_attributes": staticmethod(lambda: list(names))}
    return type(processor_class.__name__, (processor_class, _NoVideo), members)


def _compact(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> np.ndarray:
    if "mask" in name:
        tensor = tensor.bool()
    elif tensor.is_floating_point():
        tensor = tensor.to(dtype)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()
