"""From a Gemma 4 checkpoint to a model for the FSDP backend and the embedded engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import Gemma4ForConditionalGeneration

from relax_core import UserError, option
from relax_core.interfaces.bridge import (
    Classes,
    LanguageModel,
    MediaProcessor,
    MediaSettings,
    ModelBridge,
    ModelInfo,
    read_model_config,
)
from relax_core.modeling.pretrained import load_network
from relax_core.registry import Registry
from relax_core.samples import Ids, Sample
from relax_gemma4.model import Gemma4Model


@dataclass
class Gemma4Bridge(ModelBridge):
    train_towers: bool = option(False, "Train the image encoder too, if the data has images.")

    def __post_init__(self) -> None:
        self._general: ModelBridge = Registry().load("bridge", "hf")()

    def inspect(self, path: str) -> ModelInfo:
        config = read_model_config(path)
        if (model_type := config.get("model_type")) != "gemma4":
            raise UserError(f"bridge.name=gemma4, but {path} is a {model_type} model.")
        info = self._general.inspect(path)
        if (config.get("text_config") or {}).get("use_bidirectional_attention") == "all":
            raise UserError(f"model.path: {path} has use_bidirectional_attention=all, so it is not a causal LM.")
        return replace(info, media=OnlyImages(info.media) if info.media and config.get("vision_config") else None)

    def outline(self, path: str, classes: Classes | None = None) -> LanguageModel:
        whole = self._whole_outline(path)
        return Gemma4Model(whole.network, whole, trains_towers=self.train_towers)

    def load(self, path: str) -> LanguageModel:
        return self._load(path, trains_towers=False, vision_config=None)

    def load_with_media(self, path: str) -> LanguageModel:
        return self._load(path, trains_towers=self.train_towers)

    def _load(self, path: str, *, trains_towers: bool, **settings: Any) -> LanguageModel:
        # Gemma4ForCausalLM looks for its weights under other names, and would start from random ones.
        network, _ = load_network(Gemma4ForConditionalGeneration, path, audio_config=None, **settings)
        return Gemma4Model(network, self._whole_outline(path), trains_towers=trains_towers).eval()

    def _whole_outline(self, path: str) -> LanguageModel:
        outline = self._general.outline(path)
        assert outline
        return outline


@dataclass(frozen=True)
class OnlyImages:
    """Refuses the sound that the checkpoint's own processor would take."""

    processor: MediaProcessor

    def configured(self, settings: MediaSettings) -> "OnlyImages":
        return OnlyImages(self.processor.configured(settings))

    def length(self, ids: Ids, parts: Sequence[dict[str, Any]]) -> int:
        return self.processor.length(ids, _without_sound(parts))

    def expand(self, sample: Sample, parts: Sequence[dict[str, Any]]) -> Sample:
        return self.processor.expand(sample, _without_sound(parts))


def _without_sound(parts: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    if any(part["type"] == "audio" for part in parts):
        raise UserError("The bridge gemma4 reads no audio.")
    return parts
