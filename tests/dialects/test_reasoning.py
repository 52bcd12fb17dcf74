"""Reasoning is trained under the context that a sampler would have."""

import pytest

from relax_core import UserError

CUTS_ALL_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def field(thought, answer):
    return {"content": answer, "reasoning_content": thought}


def inline(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def closed(*replies):
    return [reply + "<|im_end|>\n" for reply in replies]


@pytest.mark.parametrize("reply", [field, inline])
@pytest.mark.parametrize("template", ["thinking", CUTS_ALL_REASONING])
def test_dropped_reasoning_gets_a_sample_of_its_own(model, template, reply):
    chosen, turns = model(template), ["1", reply("Hm.", "2"), "3", reply("So.", "4")]
    assert chosen.trained(*turns) == closed(inline("Hm.", "2"), inline("So.", "4"))
    for sample, asked in zip(chosen.samples(*turns), (turns[:1], turns[:3]), strict=True):
        assert sample.ids[: sample.trained.argmax()].tolist() == chosen.prompt(*asked)
    assert "Hm." not in chosen.shown(*turns)[1]


def test_a_template_that_knows_no_reasoning_gets_it_as_text(model):
    chosen, turns = model("chatml"), ["1", field("Hm.", "2"), "3", field("So.", "4")]
    assert len(chosen.samples(*turns)) == 1
    assert chosen.trained(*turns) == closed(inline("Hm.", "2"), inline("So.", "4"))


def test_a_template_may_read_reasoning_from_another_field(model):
    chosen = model(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n({{ m.thinking }}){{ m.content }}<|im_end|>\n{% endfor %}"
    )
    assert chosen.trained("1", field("Hm.", "2")) == closed("(Hm.)2")


def test_reasoning_that_can_never_be_printed_is_an_error(model):
    gated = model(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content if enable_thinking }}{{ m.content }}"
        "<|im_end|>\n{% endfor %}"
    )
    assert gated.trained("1", field("Hm.", "2"), template_kwargs={"enable_thinking": True}) == closed("Hm.2")
    with pytest.raises(UserError, match="leaves out the reasoning of message 2"):
        gated.samples("1", field("Hm.", "2"))


def test_the_steps_of_one_turn_share_a_sample(model, weather):
    steps = [weather.call | {"reasoning_content": "Ask."}, weather.result, field("Cold.", "Sleet.")]
    first, second = model("thinking").shown("1", *steps, "3", field("So.", "4"), tools=weather.tools)
    assert "«<think>\nAsk." in first and "«<think>\nCold." in first
    assert second.count("«") == second.count("<think>") == 1


def test_a_last_question_does_not_cost_the_reasoning_before_it(model):
    assert model("thinking").trained("1", field("Hm.", "2"), "3") == closed(inline("Hm.", "2"))


def test_reasoning_that_is_not_trained_adds_no_sample(model):
    turns = ["1", field("Hm.", "2"), "3", field("So.", "4")]
    assert model("thinking", "dialect.last_turn_only=true").trained(*turns) == closed(inline("So.", "4"))


@pytest.mark.parametrize(("ignore", "last"), [("false", inline("", "4")), ("true", "4")])
def test_an_empty_think_block_can_be_ignored(model, ignore, last):
    chosen = model("thinking", f"dialect.ignore_empty_think={ignore}")
    assert chosen.trained(*"1234") == closed("2", last)
    assert chosen.trained("1", field("Hm.", "2")) == closed(inline("Hm.", "2"))


def test_what_the_generation_prompt_writes_is_not_trained(model):
    options = {"template_kwargs": {"opens_thought": True}}
    assert model("thinking").trained("1", field("Hm.", "2"), **options) == closed("Hm.\n</think>\n\n2")
    assert model("thinking", "dialect.ignore_empty_think=true").trained("1", "2", **options) == closed("2")


@pytest.mark.parametrize(
    ("reply", "trained"),
    [
        ("Use <think> and </think> tags.", inline("", "Use <think> and </think> tags.")),
        (inline("Not <think> again.", "End with </think>."), inline("Not <think> again.", "End with </think>.")),
        (field("Hm.", "End with </think>."), inline("Hm.", "End with </think>.")),
    ],
)
def test_a_reply_that_mentions_think_tags_is_kept_whole(model, reply, trained):
    assert model("thinking").trained("1", reply) == closed(trained)
