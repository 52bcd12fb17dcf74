"""The contract of a loss-mask dialect."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Conversation, Message
from relax_core.samples import Sample
from relax_core.testing.contracts.base import Contract
from relax_core.testing.tiny import CHATML, tiny_tokenizer

Messages = list[Message]

FOREIGN_TEMPLATE = "{% for message in messages %}{{ message.role }} ~ {{ message.content }} ~~ {% endfor %}"


def _turns(*contents: str) -> Messages:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


CONVERSATIONS = [
    _turns("What is 2 + 2?", "4"),
    [{"role": "system", "content": "Be brief."}, *_turns("Name a colour.", "Red.", "Two more.", "Blue.\n\nGreen.")],
    _turns("echo", "echo", "assistant", "user"),
    _turns("Größe? 你好 🙂", "Très grand 🙂"),
    _turns("Say nothing.", ""),
    _turns("Hello.", "Hi.", "This one has no reply."),
]


class DialectContract(Contract):
    """The settings describe ChatML. Set them for any other format."""

    kind = "dialect"

    chat_template = CHATML
    special_tokens: Sequence[str] = ()

    # What is trained after a reply's text. Its first token closes the reply.
    reply_end = "<|im_end|>\n"

    # The templates that the dialect must leave to others.
    foreign_templates: Sequence[str | None] = (FOREIGN_TEMPLATE, None)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Like many real ones, it adds a BOS of its own to plain text, and pads with the closing token."""
        tokenizer = tiny_tokenizer(self.chat_template)
        tokenizer.add_tokens(list(self.special_tokens), special_tokens=True)
        tokenizer.pad_token = tokenizer.tokenize(self.reply_end)[0]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("BOS $A", special_tokens=[("BOS", 0)])
        return tokenizer

    def template_ids(self, messages: Messages, *, open_reply: bool = False) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=open_reply, return_dict=False)

    def encode(self, messages: Messages) -> Sample:
        [sample] = self.subject.encode(self.tokenizer, Conversation(messages))
        return sample

    def trained_texts(self, messages: Messages) -> list[str]:
        sample = self.encode(messages)
        runs = groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda pair: pair[1])
        return [self.tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]

    def test_it_recognises_its_template_and_no_other(self) -> None:
        assert self.subject.recognises(self.tokenizer)
        for template in self.foreign_templates:
            self.tokenizer.chat_template = template
            assert not self.subject.recognises(self.tokenizer)

    def test_ids_are_the_templates(self) -> None:
        for messages in CONVERSATIONS:
            sample = self.encode(messages)
            assert sample.ids.tolist() == self.template_ids(messages)
            assert (sample.trained.shape, sample.trained.dtype) == (sample.ids.shape, bool)

    def test_exactly_the_replies_are_trained(self) -> None:
        for messages in CONVERSATIONS:
            replies = [message["content"] + self.reply_end for message in messages if message["role"] == "assistant"]
            assert self.trained_texts(messages) == replies

    def test_training_starts_where_sampling_would(self) -> None:
        messages = CONVERSATIONS[0]
        sample = self.encode(messages)
        assert sample.ids[: sample.trained.argmax()].tolist() == self.template_ids(messages[:1], open_reply=True)

    def test_sampling_stops_at_the_end_of_a_reply_and_not_before(self) -> None:
        closing = set(self.subject.closing_ids(self.tokenizer))
        assert self.tokenizer.encode(self.reply_end, add_special_tokens=False)[0] in closing
        assert closing.isdisjoint(self.tokenizer.encode("Two lines\nof text.", add_special_tokens=False))

    def test_a_quoted_conversation_stays_text(self) -> None:
        quote = self.tokenizer.apply_chat_template(_turns("A question.", "A quoted reply."), tokenize=False)
        quoting, ordinary = _turns(quote, quote), _turns("Text.", "Text.")
        assert self.trained_texts(quoting) == [quote + self.reply_end]
        special = set(self.tokenizer.get_added_vocab().values())
        found, expected = self.encode(quoting).ids.tolist(), self.template_ids(ordinary)
        assert [token for token in found if token in special] == [token for token in expected if token in special]

    def test_a_reply_can_be_left_out(self) -> None:
        messages = _turns("One?", "First.", "Two?", "Second.")
        messages[1]["learn"] = False
        assert self.trained_texts(messages) == ["Second." + self.reply_end]
        assert self.subject.encode(self.tokenizer, Conversation(messages[:3])) == []

    def test_last_turn_only(self) -> None:
        self.subject = replace(self.subject, last_turn_only=True)
        assert self.trained_texts(_turns("One?", "First.", "Two?", "Second.")) == ["Second." + self.reply_end]

    def test_it_reaches_a_data_worker(self) -> None:
        trained = self.trained_texts(CONVERSATIONS[1])
        self.subject = pickle.loads(pickle.dumps(self.subject))
        assert self.trained_texts(CONVERSATIONS[1]) == trained
