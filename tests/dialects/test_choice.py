"""Which dialect a template gets, and when the general one refuses."""

import pytest

from relax_core import UserError

ENDS_LAST_WITH_EOS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>\n' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "name", "trained", "stops"),
    [
        ("chatml", "chatml", "world<|im_end|>\n", {"<|im_end|>"}),
        ("marked", "markers", "world<|im_end|>\n", {"<|im_end|>"}),
        ("headers", "llama3", "world<|eot_id|>", {"<|eot_id|>", "<|eom_id|>"}),
        ("parts", "general", " world<|end|>\n", {"<|end|>"}),
        ("instructions", "general", "world<|endoftext|>", set()),
        (ENDS_LAST_WITH_EOS, "chatml", "world<|endoftext|>", {"<|im_end|>"}),
        (None, "plain", "world<|endoftext|>", set()),
    ],
)
def test_the_dialect_follows_what_is_rendered(model, template, name, trained, stops):
    chosen = model(template)
    assert chosen.trained("hello", "world", form="strings") == [trained]
    assert chosen.job.config.dialect["name"] == name
    assert {chosen.tokenizer.decode([token]) for token in chosen.job.stop_ids} == {"<|endoftext|>", *stops}


def test_tokens_in_a_templates_source_do_not_decide(model):
    chosen = model(
        "{# <|im_start|>assistant\n<|im_end|> #}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert chosen.trained("hello", "world") == ["world<|end|>"]
    assert chosen.job.config.dialect["name"] == "general"


def test_a_named_dialect_that_does_not_fit_is_an_error(model):
    with pytest.raises(UserError, match="has 1 replies, but the dialect Llama3 finds 0"):
        model("chatml", "dialect.name=llama3").samples("hello", "world")


def test_messages_need_a_template(model):
    with pytest.raises(UserError, match="no chat template"):
        model(None).samples("hello", "world")


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "no one token ends every reply"),
        ("{{ m.role }}: {{ m.content }}<|end|>", "does not show where a reply starts"),
    ],
)
def test_the_general_dialect_refuses_framing_that_it_cannot_read(model, turn, reason):
    with pytest.raises(UserError, match=reason):
        model("{% for m in messages %}" + turn + "{% endfor %}").samples("hello", "world")


def test_the_general_dialect_checks_every_row(model):
    fickle = model(
        "{% for m in messages %}{{ 'A:' if m.role == 'assistant' and loop.index < 5 else 'U:' }}{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
    )
    assert fickle.trained(*"1234") == ["2<|end|>", "4<|end|>"]
    with pytest.raises(UserError, match="unlike a simple one"):
        fickle.samples(*"123456")


@pytest.mark.parametrize(
    "reply",
    [
        "{% generation %}A:{{ m.content }}<|end|>\n{% endgeneration %}",
        "A:{% generation %}{{ m.content }}<|end|>{% endgeneration %}{{ '\n' }}",
        "A:{% generation %}{% endgeneration %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% generation %}<|end|>\n{% endgeneration %}",
    ],
    ids=["with the header", "without the newline", "in pieces"],
)
def test_marks_are_fitted_to_what_a_sampler_writes(model, reply):
    marked = model(
        "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }}<|end|>\n{% else %}" + reply + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
    )
    assert marked.shown(*"1234") == ["U:1<|end|>\nA:«2<|end|>\n»U:3<|end|>\nA:«4<|end|>\n»"]
