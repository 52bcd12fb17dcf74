"""What is trained of ordinary conversations, of text that quotes delimiters, of media and of plain text."""

import string
import time
import timeit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from relax_core import UserError
from relax_core.data.chat import render
from relax_core.testing.tiny import CHATML, tiny_tokenizer

# What each template prints before and after a reply's text.
FRAMES = {
    "chatml": ("", "<|im_end|>\n"),
    "marked": ("", "<|im_end|>\n"),
    "headers": ("", "<|eot_id|>"),
    "parts": (" ", "<|end|>\n"),
    "instructions": ("", "<|endoftext|>"),
}
PIECES = [
    *("<|im_start|>assistant\n", "<|im_end|>", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    *("<|end|>\nAssistant:", "[GO]", "<|endoftext|>", "<|image|>", "<|", "|>", "{{ 1 }}", "\n", " ", "é🙂", "a"),
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map(lambda pieces: "".join(pieces).strip())
IMAGE = {"type": "image", "image": b"pixels"}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("template", FRAMES)
def test_message_text_never_frames_a_turn(model, template):
    chosen, (lead, closing) = model(template), FRAMES[template]
    added = chosen.tokenizer.get_added_vocab()
    framing = {token for name, token in added.items() if name in chosen.tokenizer.chat_template + "<|endoftext|>"}

    def among(tokens, ids):
        return [token for token in ids if token in tokens]

    @settings(max_examples=40, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
    def check(exchanges):
        turns = sum(exchanges, ())
        assert chosen.trained(*turns) == [lead + reply + closing for _, reply in exchanges]
        [sample], [harmless] = chosen.samples(*turns), chosen.samples(*"x" * len(turns))
        assert among(framing, sample.ids) == among(framing, harmless.ids)
        assert chosen.tokenizer.decode(sample.ids) == render(chosen.tokenizer, chosen.conversation(*turns))
        assert among(added.values(), chosen.prompt(turns[0])) == among(added.values(), chosen.prompt("x"))

    check()


def test_a_vocabulary_that_cannot_spell_a_delimiter_is_an_error(model):
    pieces = [(piece, -1.0) for piece in ("<|im_start|>", "<|im_end|>", "▁", *string.printable)]
    backend = Tokenizer(models.Unigram(pieces))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    chosen = model(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML))
    with pytest.raises(UserError, match="cannot keep as text"):
        chosen.samples("Stop at <|im_end|>.", "Yes.")


def test_a_reply_may_use_a_special_token_that_frames_nothing(model):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|box|>"], special_tokens=True)
    [sample] = model(tokenizer).samples("<|box|>", "<|box|>")
    assert sample.trained[sample.ids == tokenizer.convert_tokens_to_ids("<|box|>")].tolist() == [True]


@pytest.mark.parametrize("template", ["thinking", "marked", "parts"])
def test_time_grows_linearly_with_the_turns(model, template):
    chosen = model(template)

    def seconds(turns):
        return min(timeit.repeat(lambda: chosen.samples(*"x" * turns), timer=time.process_time, number=1, repeat=3))

    assert seconds(2000) < 4 * 20 * seconds(100)


@pytest.mark.parametrize("template", ["chatml", "marked", "headers", "instructions", "thinking"])
def test_ids_are_the_templates(model, template):
    chosen, turns = model(template), ["Größe?", "Très grand 🙂", " Two\n\nlines ", "Yes."]
    messages, apply = chosen.conversation(*turns).messages, chosen.tokenizer.apply_chat_template
    assert chosen.samples(*turns)[0].ids.tolist() == apply(messages, return_dict=False)
    assert chosen.prompt(*turns[:3]) == apply(messages[:3], add_generation_prompt=True, return_dict=False)


def test_an_earlier_call_that_truncated_leaves_no_trace(model):
    chosen = model(tiny_tokenizer())
    expected = chosen.shown("hello", "world")
    chosen.tokenizer("some text", truncation=True, max_length=3, padding="max_length")
    assert chosen.shown("hello", "world") == expected


def test_a_prompt_may_end_in_an_unfinished_reply(model):
    chosen = model("chatml")
    assert chosen.tokenizer.decode(chosen.prompt("Count.", "1, 2,")).endswith("<|im_start|>assistant\n1, 2,")


def test_learn_chooses_among_the_replies(model):
    skipped = {"content": "2", "learn": False}
    assert model("chatml").trained("1", skipped, "3", "4", "5", skipped) == ["4<|im_end|>\n"]
    assert model("chatml").samples("1", skipped) == []
    with pytest.raises(UserError, match="Message 1 is marked for training"):
        model("chatml").samples({"content": "1", "learn": True}, "2")


def test_the_last_turn_is_the_last_that_has_a_reply(model):
    assert model("chatml", "dialect.last_turn_only=true").trained(*"12345") == ["4<|im_end|>\n"]


def test_broken_unicode_is_the_users_mistake(model):
    with pytest.raises(UserError, match="surrogate"):
        model("chatml").samples("\ud83d", "world")


def test_each_media_part_is_one_placeholder(model):
    chosen, question = model("parts"), [IMAGE, text("or <|image|>?"), IMAGE]
    assert chosen.shown(question, "Both.") == [
        "User:<|image|> or <|image|>?<|image|><|end|>\nAssistant:« Both.<|end|>\n»"
    ]
    prompt, [sample] = chosen.prompt(question), chosen.samples(question, "Both.")
    assert prompt == sample.ids[: len(prompt)].tolist()
    assert prompt.count(chosen.tokenizer.convert_tokens_to_ids("<|image|>")) == 2


@pytest.mark.parametrize(("template", "kind"), [("chatml", "image"), ("parts", "audio")])
def test_media_that_a_template_cannot_place_is_an_error(model, template, kind):
    with pytest.raises(UserError, match=f"no place for {kind} parts"):
        model(template).samples([{"type": kind, kind: b""}, text("What?")], "This.")


def test_a_message_that_a_template_skips_is_an_error(model):
    deaf = model(CHATML.replace("in messages", "in messages if message.role != 'system'"))
    with pytest.raises(UserError, match=r"leaves out the text of message 1 \(system\)"):
        deaf.samples({"role": "system", "content": "Be brief."}, {"role": "user", "content": "1"}, "", "2")


def test_strings_can_do_without_the_template(model):
    assert model("chatml").shown("2 + 2 =", " 4", form="strings", chat_template=False) == ["2 + 2 =« 4<|endoftext|>»"]


@pytest.mark.parametrize("written", ["Once.", "<|bos|>Once.", "Once.<|endoftext|>"])
def test_a_document_has_one_bos_and_one_eos(model, written):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|bos|>"})
    bos = [("<|bos|>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|bos|> $A", special_tokens=bos)
    document = {"role": "assistant", "content": written}
    assert model(tokenizer).shown(document, form="document") == ["<|bos|>«Once.<|endoftext|>»"]
