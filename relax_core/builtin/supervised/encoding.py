"""From conversations to samples, with all that it takes in one object that data workers can be sent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relax_core import UserError
from relax_core.data.chat import encode_conversation, prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.interfaces.bridge import Classes, ModelInfo
from relax_core.interfaces.dialect import LossMaskDialect
from relax_core.modeling.heads import ClassHead, Head
from relax_core.samples import Sample


@dataclass(frozen=True)
class Encoder:
    model: ModelInfo
    dialect: LossMaskDialect | None
    chat_template: bool

    def replies(self, conversation: Conversation) -> list[Sample]:
        """Samples that train each reply once."""
        return [self._with_media(sample, conversation.media) for sample in self._encode(conversation)]

    def whole(self, conversation: Conversation) -> Sample:
        """For a head that reads the last token. One more token follows, and marks the place by being trained."""
        if conversation.media:
            raise UserError("it holds media, but classifiers and reward models read only text.")
        *earlier, last = conversation.messages
        if last["role"] == "assistant":
            # With the last reply alone to train, there is one sample, and it holds every message.
            messages = [*(message | {"learn": False} for message in earlier), last | {"learn": True}]
            ids = self._encode(replace(conversation, messages=messages))[-1].ids
        else:
            ids = prompt_ids(self.model.tokenizer, conversation, templated=conversation.form == "chat")
        # transformers' classifiers skip trailing padding, which may be the same token as EOS.
        ids = np.append(ids[: np.flatnonzero(ids != self.pad_id).max(initial=0) + 1], np.int32(self.pad_id))
        return Sample(ids, np.arange(len(ids)) == len(ids) - 1)

    def class_head(self, names: Sequence[str], problem: str) -> Head:
        tokenizer = self.model.tokenizer
        # The tokenizer is saved with the model, and batches cannot be classified later unless it can pad.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.pad_id)
        return ClassHead(Classes(tuple(names), problem, self.pad_id))

    @property
    def pad_id(self) -> int:
        pad_id = self.model.tokenizer.pad_token_id
        return min(self.model.eos_ids, default=0) if pad_id is None else pad_id

    def _encode(self, conversation: Conversation) -> list[Sample]:
        return encode_conversation(self.dialect, self.model.tokenizer, conversation, chat_template=self.chat_template)

    def _with_media(self, sample: Sample, parts: list[dict[str, Any]]) -> Sample:
        if not parts:
            return sample
        if not self.model.media:
            raise UserError(f"it holds {parts[0]['type']} input, but the model reads only text.")
        return self.model.media.expand(sample, parts)


def existing_classes(model: ModelInfo) -> Classes | None:
    """For a task that puts a head for classes on the model."""
    if not model.can_classify:
        raise UserError("model.path: this architecture cannot be loaded as a classifier or a reward model.")
    return model.classes


def cut(sample: Sample, tokens: int) -> Sample:
    return replace(sample, ids=sample.ids[:tokens], trained=sample.trained[:tokens])
