"""Model bridges: from a checkpoint to a network that the backends and the embedded engine can run."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from relax_core.errors import UserError
from relax_core.media import MediaInputs
from relax_core.samples import Ids, Sample

# A diffusers pipeline has this in place of config.json, and a folder for each of its parts.
PIPELINE_INDEX = "model_index.json"


class Attention(Protocol):
    """Causal attention, supplied by whoever runs the model: it knows the packing and holds any cache.

    Queries are [tokens, heads, size]; keys and values may have fewer heads. The result is shaped like the queries.
    `layer` identifies the caller, which attends once in a forward pass.
    """

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor: ...


class VocabularyPart(Protocol):
    """This rank's rows of an output layer that several ranks share out. All of them make the same calls."""

    start: int  # the first token's id

    def enter(self, hidden: Tensor) -> Tensor:
        """The same values, with a gradient that is summed over the parts."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def gathered(self, values: Tensor) -> Tensor:
        """Every part's values, joined along the last dimension."""


class OutputLayer(nn.Module, ABC):
    """What a head reads of a model."""

    hidden_size: int
    vocabulary_part: VocabularyPart | None = None

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Over the whole vocabulary, with any scaling or soft-capping."""


class Model(nn.Module, ABC):
    """What a backend needs to shard, adapt and save a network. Weights go by their names in `network`."""

    network: nn.Module
    hidden_size: int

    # What peft calls this kind of model, if it has a name for it.
    peft_task: str | None = None

    # True if the towers, which encode media, are not frozen.
    trains_towers: bool = False

    # False if LoRA leaves out the linear layers within `routers`.
    adapts_routers: bool = True

    # The name in `network` of a classifier's head, which is trained whole even with LoRA.
    class_head: str | None = None

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The repeated layers: the unit of sharding, compiling and activation checkpointing."""

    @abstractmethod
    def save(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str] = ()) -> None:
        """Write a checkpoint that holds `weights`, in their precision. The caller adds the tokenizer.

        Each read of a weight may gather it anew. Those in `untrained` are best copied from the base checkpoint.
        """

    def routers(self) -> Sequence[nn.Module]:
        """For each layer of `ModelInfo.experts`, the module that picks by one `topk` over [tokens, experts]."""
        return ()

    @property
    def can_compile(self) -> bool:
        return True


class LanguageModel(OutputLayer, Model):
    """A network split into a trunk and an output layer."""

    peft_task = "CAUSAL_LM"

    # False if tokens interact other than through the given `Attention`, as in recurrent layers.
    packs: bool = True

    # True if media take fewer positions than tokens, so that a later token's position is not its index.
    has_mrope: bool = False

    @property
    def can_compile(self) -> bool:
        # A model that does not pack runs its own attention and cache, whose shapes change at every token.
        return self.packs

    @abstractmethod
    def hidden(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The trunk: from packed ids and their positions, both [tokens], to [tokens, hidden_size]."""

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The same values under the names and shapes that the checkpoint has, which other programs load."""
        return iter(weights)

    def unpacked_hidden(self, ids: Tensor) -> Tensor:
        """For a model that does not pack: the trunk on [rows, tokens], padded on the right."""
        raise NotImplementedError

    def unpacked_next(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """For a model that does not pack: next-token logits for each row of `ids`, and the next call's state."""
        raise NotImplementedError

    def hidden_with_media(self, ids: Tensor, media: MediaInputs, attention: Attention | None) -> Tensor:
        """`hidden` for a batch that has media; with no `attention`, `unpacked_hidden`."""
        raise UserError("The data has media, which this model does not read in this task.")

    def unpacked_first(self, ids: Tensor, media: MediaInputs) -> tuple[Tensor, Any]:
        """The first call of `unpacked_next`, for prompts that have media."""
        raise NotImplementedError


@dataclass(frozen=True)
class MediaSettings:
    """Limits on an image or a frame, where None keeps the model's own, and the precision of the features."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise UserError("data.min_pixels is more than data.max_pixels.")


class MediaProcessor(Protocol):
    """Turns media into what a model reads. It can be pickled, and uses no device. Its errors name no row."""

    def configured(self, settings: MediaSettings) -> "MediaProcessor":
        """A copy that follows `settings`."""

    def length(self, ids: Ids, parts: Sequence[dict[str, Any]]) -> int:
        """How many tokens `expand` would give, at a small share of its cost."""

    def expand(self, sample: Sample, parts: Sequence[dict[str, Any]]) -> Sample:
        """Replace the n-th placeholder with the untrained tokens of the n-th part, and attach the part's features.

        The sample may hold only the first few placeholders. One that is already expanded is returned as it is.
        """


@dataclass(frozen=True)
class Experts:
    """In each of the blocks `layers`, a token goes to `top_k` of `count` experts."""

    layers: tuple[int, ...]
    top_k: int
    count: int


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: PreTrainedTokenizerBase
    eos_ids: frozenset[int]
    context_length: int | None

    # Rows of the head past this are padding, and are never sampled.
    vocab_size: int

    # None for a model that reads only text.
    media: MediaProcessor | None = None

    # For a checkpoint that is a classifier already.
    classes: "Classes | None" = None

    # False if `load_classifier` is known to refuse this architecture.
    can_classify: bool = True

    # None for a dense model, or one whose routing cannot be replayed.
    experts: Experts | None = None

    # Where in a checkpoint's folder the tokenizer goes.
    tokenizer_folder: str = ""

    def save_tokenizer(self, checkpoint: Path) -> None:
        self.tokenizer.save_pretrained(checkpoint / self.tokenizer_folder)


@dataclass(frozen=True)
class Classes:
    """What a classifier predicts. `problem` is in transformers' words, such as "regression"."""

    names: tuple[str, ...]
    problem: str
    pad_id: int  # a classifier reads the last token that is not this one


@dataclass
class ModelBridge(ABC):
    # As `Task.makes`.
    makes: ClassVar[str] = "text"

    @abstractmethod
    def inspect(self, path: str) -> ModelInfo:
        """Check the checkpoint and describe it, without loading weights."""

    @abstractmethod
    def load(self, path: str) -> LanguageModel:
        """A new copy of the model: on the CPU, in the checkpoint's precision, with dropout off."""

    def outline(self, path: str, classes: Classes | None = None) -> LanguageModel | None:
        """The model, or its classifier, on the meta device, if the bridge can build it so. It can `save`."""
        return None

    def load_with_media(self, path: str) -> LanguageModel:
        """The same, with the towers that `load` leaves out. Needed if `inspect` gives a media processor."""
        raise UserError(f"The bridge of {path} reads only text, but the data has media.")

    def load_classifier(self, path: str, classes: Classes) -> LanguageModel:
        """The same, with `logits` over the classes. A head that the checkpoint lacks starts at zero."""
        raise UserError(f"The bridge of {path} has no classification head, which this task needs.")


def read_model_config(path: str) -> dict[str, Any]:
    """The config.json of a checkpoint folder or a hub model, or its pipeline's index with a `model_type` added."""
    if Path(path).is_file():
        raise UserError(f"model.path: {path} is a file. Give the folder that holds config.json.")
    try:
        return json.loads(Path(cached_file(path, "config.json")).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        with suppress(OSError, ValueError, TypeError, KeyError):
            index = json.loads(Path(cached_file(path, PIPELINE_INDEX)).read_bytes())
            words = re.findall("[A-Z][^A-Z]*", index["_class_name"].removesuffix("Pipeline"))
            return index | {"model_type": "_".join(words).lower()}
        if isinstance(error.__cause__, GatedRepoError):
            cause = f"is gated. Ask for access at https://huggingface.co/{path}, then run `hf auth login`"
        elif Path(path).is_dir():
            cause = "has no readable config.json"
        elif Path(path).is_absolute() or path.startswith("."):
            cause = "does not exist"
        else:
            cause = "is not a folder, and the Hugging Face hub did not serve it. If it is private, run `hf auth login`"
        raise UserError(f"model.path: {path} {cause}.") from error


def pipeline_folder(path: str, part: str = "*") -> Path:
    """Of a diffusers pipeline. Of one on the hub, `part` is downloaded."""
    wanted = [PIPELINE_INDEX, f"{part}/*"]
    return Path(path if Path(path).is_dir() else snapshot_download(path, allow_patterns=wanted))


def pipeline_parts(folder: Path) -> list[Path]:
    """The folders that a pipeline's index names. Any other checkpoint has none."""
    names = json.loads((folder / PIPELINE_INDEX).read_bytes()) if (folder / PIPELINE_INDEX).is_file() else ()
    return sorted(path for path in folder.iterdir() if path.name in names and path.is_dir())
