"""Loss-mask dialects: which tokens of a rendered conversation are the model's own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from relax_core.samples import Sample


@dataclass
class LossMaskDialect(ABC):
    @abstractmethod
    def recognises(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether the tokenizer's chat template renders this dialect. It may have none."""

    @abstractmethod
    def closing_ids(self, tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
        """The tokens that close a reply. Sampling stops at them."""

    @abstractmethod
    def encode(self, tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, Any]]) -> Sample:
        """The conversation as its template renders it, with each reply trained through its closing marker's line."""
