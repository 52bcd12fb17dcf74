import pytest
from relax_agents.parsers import Gemma4, Hermes, Llama3, QwenXml

SCHEMAS = {"f": {"properties": {"text": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"type": "integer"}}}}
PARAMETERS = "<parameter=text>\n1\n</parameter>\n<parameter=n>\n1\n</parameter>"
XML = f"<tool_call>\n<function=f>\n{PARAMETERS}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("parser", "text", "arguments"),
    [
        (Hermes, '<tool_call>{"name": "f"}</tool_call>', {}),
        (QwenXml, XML, {"text": "1", "n": 1}),
        (Llama3, '<|python_tag|>{"name": "f", "parameters": {"n": 1}}', {"n": 1}),
        (
            Gemma4,
            '<|tool_call>call:f{a:[{b:true}],text:<|"|>x,y:"<|"|>}<tool_call|>',
            {"a": [{"b": True}], "text": 'x,y:"'},
        ),
    ],
)
def test_a_call_is_read(parser, text, arguments):
    parsed = parser().parse(text, SCHEMAS)
    assert (parsed.content, parsed.calls, parsed.is_malformed) == ("", [("f", arguments)], False)
    assert parser().parse(text, {}).content == text


@pytest.mark.parametrize(
    "call",
    ['{"name": "f", "argu', "[1]", '{"name": 1}', '{"name": "f", "arguments": 1}', "[" * 100_000]
    + [f'{{"name": "f", "arguments": {{"n": {value}}}}}' for value in ("NaN", "1e999", '"\\ud800"')],
    ids=lambda call: call[-12:],
)
def test_a_malformed_call_stays_in_the_text(call):
    parsed = Hermes().parse(f'<tool_call>{{"name": "f"}}</tool_call>\n<tool_call>{call}</tool_call>', SCHEMAS)
    assert (parsed.content, parsed.calls, parsed.is_malformed) == (f"<tool_call>{call}</tool_call>", [("f", {})], True)


@pytest.mark.parametrize(
    ("text", "content"), [("<think>\n{}\n</think>\n\nb", "b"), ("{}</think>b", "b"), ("<think>{}", "")]
)
def test_a_call_within_reasoning_is_no_call(text, content):
    parsed = Hermes().parse(text.format(call := '<tool_call>{"name": "f"}</tool_call>'), SCHEMAS)
    assert (parsed.reasoning, parsed.content, parsed.calls) == (call, content, [])
