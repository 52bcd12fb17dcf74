"""Published templates and tokenizers, against the mask that transformers computes from generation tags.

TRL ships models' own templates, and a copy of each with tags added. Relax gets the one without.
"""

from functools import cache

import pytest
from transformers import AutoTokenizer

from relax_core import UserError
from relax_core.config import DataConfig
from relax_core.data.examples import read_demonstration
from relax_core.data.tables import open_table
from relax_core.testing.templates import published_template

TURNS = ["What is 2 + 2?", "4", "Größe? 你好", "Two lines:\n\n- très grand 🙂"]


@cache
def downloaded(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def assert_equals_tagged(chosen, name, turns, tools=None, parts=False):
    messages = chosen.conversation(*turns).messages
    if parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    expected = chosen.tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=published_template(f"{name}_training"), return_assistant_tokens_mask=True
    )
    [sample] = chosen.samples(*turns, tools=tools)
    assert sample.ids.tolist() == expected["input_ids"]
    assert sample.trained.tolist() == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        *((name, "chatml") for name in ("smollm2", "qwen2_5", "qwen2_5_vl", "qwen3_vl", "lfm2")),
        *((name, "llama3") for name in ("llama3", "llama3_1", "llama3_2")),
        *((name, "general") for name in ("gemma", "gemma3", "cohere", "phi4", "mistral", "mistral_nemo")),
    ],
)
def test_the_mask_is_the_tagged_templates(model, name, dialect):
    chosen = model(published_template(name))
    assert_equals_tagged(chosen, name, TURNS)
    assert chosen.job.config.dialect["name"] == dialect


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_vl", "qwen3_coder", "llama3_1", "mistral_nemo"])
def test_so_it_is_with_tools(model, weather, name):
    assert_equals_tagged(
        model(published_template(name)), name, ["Oslo?", weather.call, weather.result, "Wet."], weather.tools
    )


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "llama3_1", "gemma4", "glm4moe"])
def test_tags_are_read_as_transformers_reads_them(model, name):
    assert_equals_tagged(model(published_template(f"{name}_training")), name, TURNS)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_each_thought_follows_the_prompt_that_a_sampler_gets(model, name):
    chosen = model(published_template(name))
    turns = ["1", {"content": "2", "reasoning_content": "Hm."}, "3", {"content": "4", "reasoning_content": "So."}]
    for sample, end, thought in zip(chosen.samples(*turns), (1, 3), ("Hm.", "So."), strict=True):
        (_, context), (_, reply) = chosen.runs(sample)
        assert context == chosen.tokenizer.decode(chosen.prompt(*turns[:end]))
        assert thought in reply and "Hm." not in context


@pytest.mark.parametrize(("name", "placeholder"), [("qwen3_vl", "<|image_pad|>"), ("smolvlm", "<image>")])
def test_an_image_is_one_placeholder(model, name, placeholder):
    chosen = model(published_template(name))
    [sample] = chosen.samples([{"type": "image", "image": b""}, {"type": "text", "text": placeholder}], placeholder)
    assert sample.ids.tolist().count(chosen.tokenizer.convert_tokens_to_ids(placeholder)) == 1


@pytest.mark.parametrize("name", ["glm4moe", "gptoss"])
def test_a_reply_without_a_fixed_end_is_refused(model, name):
    with pytest.raises(UserError, match="Cannot tell for sure"):
        model(published_template(name)).samples(*TURNS)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [("SmolLM2-135M", "smollm2"), ("SmolVLM-256M", "smolvlm")])
def test_real_tokenizers(model, size, name):
    chosen = model(downloaded(f"HuggingFaceTB/{size}-Instruct"))
    assert_equals_tagged(chosen, name, TURNS, parts=name == "smolvlm")
    quoting = f"Stop at {chosen.tokenizer.eos_token}, please."
    [quoted], [ordinary] = chosen.samples(quoting, quoting), chosen.samples("1", "2")
    assert chosen.tokenizer.decode(quoted.ids).count(quoting) == 2
    assert sum(quoted.ids == chosen.tokenizer.eos_token_id) == sum(ordinary.ids == chosen.tokenizer.eos_token_id)


@pytest.mark.slow
def test_a_token_that_spans_the_prompts_end_is_trained(model):
    gpt2 = model(downloaded("openai-community/gpt2"))
    assert gpt2.shown("Hello ", "world", form="strings") == ["Hello« world<|endoftext|>»"]


@pytest.mark.slow
def test_public_tool_data_trains_on_a_template_without_tools(model, public_file):
    chosen = model(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"))
    table, calls = open_table(str(public_file("sharegpt_tools.json"))), 0
    for record in table.read(range(len(table))):
        [row] = read_demonstration(record, DataConfig()).conversations
        [sample] = chosen.samples(*row.messages, tools=row.tools)
        trained = [text for is_trained, text in chosen.runs(sample) if is_trained]
        replies = [message for message in row.messages if message["role"] == "assistant"]
        for text, reply in zip(trained, replies, strict=True):
            assert text.lstrip().startswith(reply["content"].strip()) and text.endswith("<|im_end|>\n")
            assert text.count("<tool_call>") == len(reply.get("tool_calls", ()))
            calls += text.count("<tool_call>")
        context = chosen.tokenizer.decode(sample.ids[~sample.trained])
        assert all(tool["function"]["name"] in context for tool in row.tools or ())
        assert all(message["content"].strip() in context for message in row.messages if message not in replies)
    assert calls > 0
