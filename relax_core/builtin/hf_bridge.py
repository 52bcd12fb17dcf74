"""The bridge for any causal LM that transformers loads, with or without towers for images and audio."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from relax_core import UserError, option
from relax_core.builtin.hf_model import HfClassifier, HfModel
from relax_core.builtin.hf_multimodal import HfMultimodal
from relax_core.builtin.hf_processor import HfProcessor
from relax_core.builtin.hf_routers import replayable_experts
from relax_core.errors import describe
from relax_core.interfaces.bridge import Classes, LanguageModel, ModelBridge, ModelInfo, read_model_config
from relax_core.modeling.attention import TiledAttention
from relax_core.modeling.forest import Forest
from relax_core.modeling.pretrained import load_network

log = logging.getLogger(__name__)

# Two sequences that share a prefix and one that does not: enough to show anything that leaks between them.
PROBE = np.array([[5, 9, 7, 12, 6, 11], [5, 9, 7, 8, 13, 10], [14, 6, 10, 9, 5, 7]], np.int32)


@dataclass
class HfBridge(ModelBridge):
    train_towers: bool = option(False, "Train the image and audio encoders too, if the data has media.")

    def __post_init__(self) -> None:
        self._abilities: dict[tuple[type, str], dict[str, bool]] = {}

    def inspect(self, path: str) -> ModelInfo:
        try:
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"model.path: transformers cannot open {path}. {describe(error)}") from error
        multimodal = _is_multimodal(path)
        if not (multimodal or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING) or config.is_encoder_decoder:
            raise UserError(f"model.path: {path} is a {config.model_type} model, which is not a causal LM.")
        if getattr(config, "quantization_config", None):
            raise UserError(f"model.path: {path} is quantised. Train from the unquantised checkpoint.")
        if Path(path).is_dir() and not any(Path(path).glob("model*.safetensors")):
            raise UserError(f"model.path: {path} holds no model.safetensors. Pickled weights are not loaded.")
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise UserError(f"model.path: {path} holds no tokenizer.")
        if multimodal:
            # The processor's template is the one that knows media, and often the only one.
            with suppress(OSError):
                template = ProcessorMixin.get_processor_dict(path)[0].get("chat_template")
                tokenizer.chat_template = template or tokenizer.chat_template
        text = config.get_text_config()
        try:
            generation = GenerationConfig.from_pretrained(path)
        except OSError:
            generation = GenerationConfig.from_model_config(config)
        # Of the generation config only the end tokens count: sampling is the run's to decide.
        ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        has_experts = any("expert" in name and value for name, value in text.to_dict().items())
        return ModelInfo(
            tokenizer=tokenizer,
            eos_ids=frozenset(end for end in (*ends, tokenizer.eos_token_id) if end is not None),
            context_length=getattr(text, "max_position_embeddings", None),
            vocab_size=min(text.vocab_size, max(tokenizer.get_vocab().values()) + 1),
            media=HfProcessor(path) if multimodal else None,
            classes=_classes(config),
            can_classify=type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            experts=replayable_experts(self.outline(path).blocks(), text.hidden_size) if has_experts else None,
        )

    def outline(self, path: str, classes: Classes | None = None) -> LanguageModel:
        loader: Any = AutoModelForMultimodalLM if _is_multimodal(path) else AutoModelForCausalLM
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, **(_settings_of(classes) if classes else {}))
        with torch.device("meta"):
            network = (AutoModelForSequenceClassification if classes else loader).from_config(config)
        outline = (HfClassifier if classes else HfModel)(network, packs=False, separate_head=False)
        outline.trains_towers = self.train_towers
        return outline

    def load(self, path: str) -> LanguageModel:
        model = self._whole(path)
        if isinstance(model, HfMultimodal):
            model.drop_towers()
        return model

    def load_with_media(self, path: str) -> LanguageModel:
        model = self._whole(path)
        if not isinstance(model, HfMultimodal):
            raise UserError(f"model.path: the data has media, but the bridge hf can run {path} only on text.")
        model.keep_towers(trained=self.train_towers)
        return model

    def load_classifier(self, path: str, classes: Classes) -> LanguageModel:
        network, new = load_network(
            AutoModelForSequenceClassification, path, may_lack="score.weight", **_settings_of(classes)
        )
        if not isinstance(getattr(network, "score", None), nn.Linear) or network.score.bias is not None:
            raise UserError(f"model.path: the classification head of {path} is not a plain linear layer.")
        model = self._wrapped(HfClassifier, network, path)
        if new:
            nn.init.zeros_(network.score.weight)
        return model

    def _whole(self, path: str) -> LanguageModel:
        multimodal = _is_multimodal(path)
        network, _ = load_network(AutoModelForMultimodalLM if multimodal else AutoModelForCausalLM, path)
        splits = (
            multimodal and HfMultimodal.suits(network) and self._tried(HfMultimodal, network, path)["separate_head"]
        )
        return self._wrapped(HfMultimodal if splits else HfModel, network, path)

    def _wrapped(self, wrapper: type[HfModel], network: PreTrainedModel, path: str) -> LanguageModel:
        return wrapper(network, **self._tried(wrapper, network, path)).eval()

    def _tried(self, wrapper: type[HfModel], network: PreTrainedModel, path: str) -> dict[str, bool]:
        if (wrapper, path) not in self._abilities:
            self._abilities[wrapper, path] = _abilities(wrapper, network)
        return self._abilities[wrapper, path]


def _classes(config: Any) -> Classes | None:
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    names = tuple(name for _, name in sorted(config.id2label.items()))
    problem = config.problem_type or ("single_label_classification" if len(names) > 1 else "regression")
    return Classes(names, problem, config.get_text_config().pad_token_id)


def _settings_of(classes: Classes) -> dict[str, Any]:
    names = dict(enumerate(classes.names))
    numbers = {name: number for number, name in names.items()}
    return {"id2label": names, "label2id": numbers, "problem_type": classes.problem, "pad_token_id": classes.pad_id}


def _is_multimodal(path: str) -> bool:
    return read_model_config(path).get("model_type") in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


@torch.no_grad()
def _abilities(wrapper: type[HfModel], network: PreTrainedModel) -> dict[str, bool]:
    """Try each fast path against the model's own forward pass, since no flag says whether it applies."""
    ids = torch.from_numpy(PROBE).long()
    expected = wrapper.stock_output(network, ids)
    body = wrapper.body(network)
    stock_attention = body.config._attn_implementation
    try:
        model = wrapper(network, packs=False, separate_head=True)
        _require_close(model.output(model.unpacked_hidden(ids)), expected)
        separate_head = True
    except Exception:
        separate_head = False
    try:
        _require_close(_packed_logits(wrapper, network, separate_head), expected)
    except Exception as error:
        log.warning("This model runs on the slower, unpacked path: %s.", error)
        return {"packs": False, "separate_head": separate_head}
    finally:
        body.set_attn_implementation(stock_attention)
    return {"packs": True, "separate_head": separate_head}


def _packed_logits(wrapper: type[HfModel], network: PreTrainedModel, separate_head: bool) -> Tensor:
    config: Any = network.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {' and '.join(sorted(others))} layers")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        raise NotImplementedError("its rotary embedding depends on the longest sequence in a batch")
    if not wrapper.body(network)._can_set_attn_implementation():
        raise NotImplementedError("its attention cannot be swapped")

    forest = Forest.of(list(PROBE))
    attention = TiledAttention(forest, torch.device("cpu"))
    windows: dict[nn.Module, int] = {}

    def watched(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        if layer in windows or k.shape != v.shape:
            raise NotImplementedError("its keys and values do not fit one paged cache")
        windows[layer] = window
        return attention(layer, q, k, v, scale, window, softcap)

    model = wrapper(network, packs=True, separate_head=separate_head)
    ids, positions = torch.from_numpy(forest.ids).long(), torch.from_numpy(forest.positions).long()
    logits = model.output(model.hidden(ids, positions, watched))  # type: ignore[arg-type]
    if len(windows) < len(model.blocks()):
        raise NotImplementedError("some of its layers have no attention")
    # The probe is shorter than any window, so one that is applied through the mask alone would go unseen.
    slides = "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))
    if slides and not any(windows.values()):
        raise NotImplementedError("its sliding window is not passed to the attention")
    return logits[torch.from_numpy(np.stack(forest.paths))]


def _require_close(logits: Tensor, expected: Tensor) -> None:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    error = (logits.float() - expected.float()).std(-1).norm() / expected.float().std(-1).norm()
    if not error < tolerance:
        raise NotImplementedError("packed samples give other logits than separate ones")
