"""A checkpoint is a folder with config.json, model.safetensors and a tokenizer."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from relax_core import UserError
from relax_core.interfaces.bridge import Attention, LanguageModel, ModelBridge, ModelInfo, read_model_config
from relax_sprig.network import Sprig, SprigConfig

WEIGHTS = "model.safetensors"


class SprigModel(LanguageModel):
    network: Sprig

    def __init__(self, network: Sprig) -> None:
        super().__init__()
        self.network, self.hidden_size = network, network.config.width

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.network.blocks)

    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self.network(ids, positions, attention)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network.head(hidden)

    def save(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "sprig", **asdict(self.network.config)}))
        save_file(dict(weights), folder / WEIGHTS)


class SprigBridge(ModelBridge):
    def inspect(self, path: str) -> ModelInfo:
        config = _read_config(path)
        for name in (WEIGHTS, "tokenizer.json"):
            if not Path(path, name).is_file():
                raise UserError(f"model.path: {path} holds no {name}.")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
        eos_ids = frozenset({tokenizer.eos_token_id} - {None})
        return ModelInfo(tokenizer, eos_ids, config.context_length, min(config.vocab_size, len(tokenizer)))

    def load(self, path: str) -> LanguageModel:
        with torch.device("meta"):
            network = Sprig(_read_config(path))
        try:
            # Assigning, unlike copying, keeps the checkpoint's precision.
            network.load_state_dict(load_file(Path(path, WEIGHTS)), assign=True)
        except (RuntimeError, SafetensorError) as error:
            raise UserError(f"model.path: the weights of {path} do not load. {error}") from error
        return SprigModel(network).eval()


def _read_config(path: str) -> SprigConfig:
    settings = read_model_config(path)
    if settings.pop("model_type", None) != "sprig":
        raise UserError(f"model.path: {path} is not a sprig model.")
    try:
        return SprigConfig(**settings)
    except TypeError as error:
        raise UserError(f"model.path: the config.json of {path} does not fit. {error}") from error
