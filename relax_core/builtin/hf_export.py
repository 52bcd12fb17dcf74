"""Writes a transformers network as its base checkpoint was written: the same files, names and shapes."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import cached_file

from relax_core.errors import RunError
from relax_core.export.shards import Shards

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
CLASSIFIER_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")
VOCABULARY_HEAD = "lm_head"


class HfExport:
    def __init__(self, network: PreTrainedModel, *, classifier: bool) -> None:
        """Call it on the network as loaded: adapters, sharding and dropping towers change its names and class."""
        self._network, self._classifier, self._architecture = network, classifier, type(network).__name__
        self._loaded = dict.fromkeys(network.state_dict(), True)
        first_names = {parameter: name for name, parameter in network.named_parameters()}
        # A tied weight has several names. It is trained under its first, and a checkpoint may hold any of them.
        self._weight_of = {name: first_names[tied] for name, tied in network.named_parameters(remove_duplicate=False)}

    def write(self, weights: Mapping[str, Tensor], folder: Path, untrained: Collection[str]) -> None:
        for name, _ in self._network.named_parameters():
            if name in self._weight_of and name not in weights:
                raise ValueError(f"The weights to save lack {name}.")
        shards, shapes, sources = self._shards, self._shapes, dict(self._sources)
        base = shards.folder
        dropped = {name for name in shapes if self._classifier and VOCABULARY_HEAD in name.split(".")}
        trained = {name for name, weight in self._weight_of.items() if weight in weights and weight not in untrained}
        stored = {self._weight_of.get(name) for names, _ in sources.values() for name in names}
        sources |= {name: ((name,), False) for name in weights if name not in stored}
        sizes: Counter[torch.dtype] = Counter()

        @lru_cache(maxsize=4)  # A shard lists an expert's weights together, which come from several fused ones.
        def unconverted(names: tuple[str, ...]) -> dict[str, Tensor]:
            return self._unconverted(names, weights)

        def tensor(name: str) -> Tensor:
            names, converted = sources[name]
            found = unconverted(names)[name] if converted else weights[self._weight_of[names[0]]]
            sizes[found.dtype] += found.numel()
            return found

        folder.mkdir(parents=True, exist_ok=True)
        new = {name for name, (names, _) in sources.items() if trained.intersection(names)}
        shards.rewrite(folder, new, tensor, dropped)
        config = self._config(base, max(sizes, key=sizes.__getitem__, default=None))
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        with suppress(FileNotFoundError):
            shutil.copyfile(base / GENERATION_CONFIG, folder / GENERATION_CONFIG)
        for name in PROCESSOR_FILES if self._network.config.sub_configs else ():
            with suppress(OSError):  # A run on text has not downloaded these yet.
                shutil.copyfile(cached_file(self._network.name_or_path, name), folder / name)

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """A tied weight comes once."""
        renamed = {names[0]: stored for stored, (names, converted) in self._sources.items() if names and not converted}
        groups = {name: names for names in self._made_from for name in names}
        held: dict[str, Tensor] = {}
        for name, weight in weights:
            if name not in groups:
                yield renamed.get(name, name), weight
                continue
            held[name] = weight
            if held.keys() >= set(groups[name]):
                yield from self._unconverted(groups[name], {each: held.pop(each) for each in groups[name]}).items()

    @cached_property
    def _shards(self) -> Shards:
        return Shards.of(Path(cached_file(self._network.name_or_path, CONFIG, local_files_only=True)).parent)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shards.tensors()

    @cached_property
    def _sources(self) -> dict[str, tuple[tuple[str, ...], bool]]:
        self._find_conversions(self._shapes)
        return {name: self._loaded_into(name) for name in sorted(self._shapes, key=dot_natural_key)}

    @cached_property
    def _made_from(self) -> dict[tuple[str, ...], list[str]]:
        """For the network's weights that loading converted, the base's tensors."""
        stored = defaultdict(list)
        for name, (names, converted) in self._sources.items():
            if converted:
                stored[names].append(name)
        return stored

    def _unconverted(self, names: tuple[str, ...], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reverted = revert_weight_conversion(self._network, {name: weights[self._weight_of[name]] for name in names})
        found, tensors = {self._unprefixed(name): tensor for name, tensor in reverted.items()}, {}
        for name in self._made_from[names]:
            if (tensor := found.get(self._unprefixed(name))) is None:
                raise RunError(f"transformers cannot turn {names[0]} back into the base's {name}.")
            # transformers transposes some experts only if their shape is not the network's, so never on the way out.
            tensors[name] = tensor if tensor.shape == self._shapes[name] else tensor.mT
        return tensors

    def _find_conversions(self, stored: Collection[str]) -> None:
        """An outline was never loaded, so transformers has not noted which conversions its checkpoint needs."""
        if getattr(self._network, "_weight_conversions", None) is None:
            self._network._weight_conversions = possible = get_model_conversion_mapping(self._network)
            for name in stored:
                self._loaded_into(name)
            self._network._weight_conversions = [conversion for conversion in possible if conversion.was_used()]

    def _loaded_into(self, stored: str) -> tuple[tuple[str, ...], bool]:
        """The network's names for a tensor of the base, and whether loading did more to it than rename it."""
        transforms, prefix = self._network._weight_conversions or [], self._network.base_model_prefix
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        name, pattern = rename_source_key(stored, renamings, converters, prefix, self._loaded)
        if name not in self._loaded:
            return ((stored,) if stored in self._loaded else ()), False
        if pattern is None:
            return (name,), False
        targets = next(converter for converter in converters if pattern in converter.source_patterns).target_patterns
        return tuple(name.replace(targets[0], target) for target in targets), True

    def _unprefixed(self, name: str) -> str:
        return name.removeprefix(f"{self._network.base_model_prefix}.")

    def _config(self, base: Path, dtype: torch.dtype | None) -> dict[str, Any]:
        """The base's own, which programs with an older transformers read too."""
        config = json.loads((base / CONFIG).read_bytes()) | {"architectures": [self._architecture]}
        if self._classifier:
            config = {name: value for name, value in config.items() if not name.endswith("num_labels")}
            config |= {name: getattr(self._network.config, name) for name in CLASSIFIER_SETTINGS}
        if dtype:  # transformers casts every tensor to this as it loads.
            config.setdefault("dtype")
            for section in (config, *(config.get(name) or {} for name in self._network.config.sub_configs)):
                section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, str(dtype).split(".")[1]))
        return config
