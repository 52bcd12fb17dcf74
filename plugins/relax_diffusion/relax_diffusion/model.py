"""What an image model's bridge supplies: its transformer as a velocity, and the rest of its pipeline."""

import json
import shutil
import sys
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from relax_core import UserError
from relax_core.errors import describe
from relax_core.export.shards import save_tensors
from relax_core.interfaces.bridge import (
    PIPELINE_INDEX,
    Model,
    ModelBridge,
    ModelInfo,
    pipeline_folder,
    pipeline_parts,
)

TRANSFORMER, TOKENIZER = "transformer", "tokenizer"
PATCH = 2  # latent pixels along a token's side
# The pipelines keep 512 tokens, of which the template's ending takes 5.
MAX_PROMPT_TOKENS, TEMPLATE_END_TOKENS = 507, 5

Grid = tuple[int, int]  # an image's rows and columns of tokens


class ImageModel(Model):
    """A diffusers transformer. Latents are [rows, tokens, channels]."""

    network: Any

    # Of one token of an encoded prompt.
    text_shape: tuple[int, ...]

    def __init__(self, network: nn.Module, pipeline: Path) -> None:
        super().__init__()
        self.network, self._pipeline = network, pipeline
        self.channels: int = self.network.config.in_channels
        self.hidden_size = self.network.config.num_attention_heads * self.network.config.attention_head_dim

    @abstractmethod
    def branches(self, x: Tensor, sigma: Tensor, texts: Sequence[Tensor], grid: Grid) -> Sequence[Tensor]:
        """The velocity of all rows under each of the unpadded `texts`, by one call of each block."""

    def guided(self, positive: Tensor, negative: Tensor, guidance: float) -> Tensor:
        return negative + guidance * (positive - negative)

    def velocity(self, x: Tensor, sigma: Tensor, texts: Sequence[Tensor], grid: Grid, guidance: float) -> Tensor:
        """In float32. `texts` are the prompt and, with guidance, the negative prompt."""
        positive, *negative = self.branches(x.to(texts[0].dtype), sigma.expand(len(x)), texts, grid)
        return self.guided(positive.float(), negative[0].float(), guidance) if negative else positive.float()

    def blocks(self) -> Sequence[nn.Module]:
        return self.network.transformer_blocks

    def save(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str] = ()) -> None:
        """The whole pipeline, in the base's own files."""
        for part in pipeline_parts(self._pipeline):
            (folder / part.name).mkdir(parents=True, exist_ok=True)
            for file in filter(Path.is_file, sorted(part.iterdir())):
                target = folder / part.name / file.name
                if part.name == TRANSFORMER and file in _weight_files(part):
                    base = load_file(file)
                    trained = {name: weights[name] for name in base if name in weights and name not in untrained}
                    save_tensors(base | trained, target)
                elif part.name != TRANSFORMER or file.suffix == ".json":
                    shutil.copyfile(file, target)
        shutil.copyfile(self._pipeline / PIPELINE_INDEX, folder / PIPELINE_INDEX)


@dataclass
class ImageBridge(ModelBridge):
    """For pipelines with Qwen-Image's VAE and a flow-matching Euler scheduler."""

    makes = "images"

    # Names in diffusers.
    pipeline_class: ClassVar[str]
    transformer_class: ClassVar[str]

    model_class: ClassVar[type[ImageModel]]
    negative_prompt: ClassVar[str]

    # What SGLang's diffusion server calls the model. Set once the engine is known to replay it exactly.
    sglang_id: ClassVar[str | None] = None

    @abstractmethod
    def encode(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        """As [tokens, ...], with no padding."""

    def shift(self, pipeline: Any, tokens: int) -> float:
        """How far the schedule leans towards noise, for an image of this many tokens."""
        config = pipeline.scheduler.config
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + share * (config.max_shift - config.base_shift)

    def sigmas(self, pipeline: Any, steps: int, tokens: int) -> Tensor:
        """`steps` + 1 of them, from 1 to 0."""
        pipeline.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=self.shift(pipeline, tokens))
        return pipeline.scheduler.sigmas

    def inspect(self, path: str) -> ModelInfo:
        if part_config(path, TRANSFORMER).get("quantization_config"):
            raise UserError(f"model.path: {path} is quantised. Train from the unquantised checkpoint.")
        try:
            folder = pipeline_folder(path, TOKENIZER) / TOKENIZER
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"model.path: the tokenizer of {path} does not load. {describe(error)}") from error
        return ModelInfo(tokenizer, frozenset(), MAX_PROMPT_TOKENS, len(tokenizer), tokenizer_folder=TOKENIZER)

    def token_pixels(self, path: str) -> int:
        """The side of the square that one token stands for."""
        return PATCH * 2 ** len(part_config(path, "vae")["temperal_downsample"])

    def outline(self, path: str, classes: object = None) -> ImageModel:  # type: ignore[override]
        with torch.device("meta"):
            network = self._network(path)
        return self.model_class(network, Path(path))

    def load(self, path: str) -> ImageModel:  # type: ignore[override]
        """Each weight is mapped from its file, in its stored precision, which a checkpoint may mix."""
        try:
            folder = pipeline_folder(path)
            with init_empty_weights(include_buffers=False):
                network = self._network(path)
            files = _weight_files(folder / TRANSFORMER)
            weights = {name: weight for file in files for name, weight in load_file(file).items()}
            missing = sorted(network.load_state_dict(weights, strict=False, assign=True).missing_keys)
        except Exception as error:
            raise UserError(f"model.path: the transformer of {path} does not load. {describe(error)}") from error
        if missing:
            raise UserError(f"model.path: {path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        return self.model_class(network.eval(), folder)

    def load_pipeline(self, path: str, dtype: torch.dtype) -> Any:
        """All but the transformer, on the CPU."""
        if not sys.stderr.isatty():
            diffusers.utils.logging.disable_progress_bar()
            transformers.utils.logging.disable_progress_bar()
        loader = getattr(diffusers, self.pipeline_class)
        try:
            return loader.from_pretrained(pipeline_folder(path), transformer=None, dtype=dtype, use_safetensors=True)
        except Exception as error:
            raise UserError(f"model.path: the pipeline of {path} does not load. {describe(error)}") from error

    def _network(self, path: str) -> nn.Module:
        return getattr(diffusers, self.transformer_class).from_config(part_config(path, TRANSFORMER))


def part_config(path: str, part: str) -> dict[str, Any]:
    try:
        return json.loads(Path(cached_file(path, "config.json", subfolder=part)).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.path: {path} has no readable {part}/config.json.") from error


def _weight_files(folder: Path) -> list[Path]:
    """Without variants, such as NAME.fp16.safetensors."""
    return sorted(file for file in folder.glob("*.safetensors") if len(file.suffixes) == 1)
