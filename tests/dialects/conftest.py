import re
from functools import cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest

from relax_core.data.chat import encode_conversation, prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.testing.tiny import CHATML, tiny_job, tiny_tokenizer

TEMPLATES = {"chatml": CHATML} | {path.stem: path.read_text() for path in Path(__file__).parent.glob("templates/*")}
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?INST]|<image>")


@cache
def tokenizer_for(source):
    """Bytes, and a special token for each thing in the template that looks like one."""
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(source or ""))), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<|bos|>"})
    return tokenizer


class Model:
    """A tokenizer with the dialect that a run would choose. In a conversation, bare strings take turns."""

    def __init__(self, template, *settings):
        is_source = template is None or isinstance(template, str)
        self.tokenizer = tokenizer_for(TEMPLATES.get(template, template)) if is_source else template
        self.job = tiny_job(Path(), settings)
        self.job.model = SimpleNamespace(tokenizer=self.tokenizer, eos_ids=frozenset([self.tokenizer.eos_token_id]))

    @staticmethod
    def conversation(*turns, **fields):
        roles = ("user", "assistant")
        turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
        return Conversation([{"role": roles[index % 2]} | turn for index, turn in enumerate(turns)], **fields)

    def samples(self, *turns, chat_template=True, **fields):
        conversation = self.conversation(*turns, **fields)
        return encode_conversation(self.job.dialect, self.tokenizer, conversation, chat_template=chat_template)

    def prompt(self, *turns, templated=True, **fields):
        return prompt_ids(self.tokenizer, self.conversation(*turns, **fields), templated=templated).tolist()

    def runs(self, sample):
        groups = groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda pair: pair[1])
        return [(trained, self.tokenizer.decode([token for token, _ in run])) for trained, run in groups]

    def trained(self, *turns, **fields):
        return [text for sample in self.samples(*turns, **fields) for trained, text in self.runs(sample) if trained]

    def shown(self, *turns, **fields):
        """Each sample's text, with «» around what is trained."""
        samples = map(self.runs, self.samples(*turns, **fields))
        return ["".join(f"«{text}»" if trained else text for trained, text in runs) for runs in samples]


@pytest.fixture
def model():
    """Takes the name of a file in templates/, a template's source, None or a tokenizer; then overrides."""
    return Model


@pytest.fixture
def weather():
    """A tool, a call to it and its result."""
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    return SimpleNamespace(
        tools=[{"type": "function", "function": {"name": "weather", "description": "Sky.", "parameters": parameters}}],
        call={"role": "assistant", "content": "", "tool_calls": [call]},
        result={"role": "tool", "content": "Sleet", "name": "weather", "tool_call_id": "call00001"},
    )
