import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from relax_core import UserError
from relax_core.config import DataConfig
from relax_core.data.examples import read_demonstration, read_labelled, read_pair
from relax_core.data.rows import read_rows
from relax_core.data.tables import Record, open_table

PIXELS = b"\xff\xd8\xff" + bytes(range(60))
ENCODED = base64.b64encode(PIXELS).decode()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def shared(speaker, value):
    return {"from": speaker, "value": value}


def part(kind, source):
    return {"type": kind, kind: source}


def read(reader, columns, **data):
    return reader(Record("rows.jsonl, row 7", columns, Path("/data")), DataConfig(**data))


def demonstration(columns, **data):
    [conversation] = read(read_demonstration, columns, **data).conversations
    return conversation


CHAT = [user("Q"), assistant("A")]


@pytest.mark.parametrize(
    ("columns", "data", "form"),
    [
        ({"messages": CHAT, "prompt": "Q", "text": "rendered"}, {}, "chat"),
        ({"messages": json.dumps(CHAT), "tools": None}, {}, "chat"),
        ({"messages": [user([part("text", "Q")]), assistant("A", tool_calls=None, weight=None, id=3)]}, {}, "chat"),
        ({"conversations": [shared("human", "Q"), shared("gpt", "A")], "system": "", "tools": "[]"}, {}, "chat"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "rendered"}, {}, "strings"),
        ({"conversations": [shared("Human", "Q"), shared(" GPT ", "A")]}, {}, "chat"),
        ({"prompt": "Q", "completion": "A"}, {}, "strings"),
        ({"prompt": "Q", "response": "A"}, {}, "strings"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, "chat"),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, {}, "chat"),
        ({"question": "Q", "answer": "A"}, {}, "strings"),
        ({"Question": "Q", "ANSWER": "A"}, {}, "strings"),
        ({"prompt": CHAT[:1], "reward_model": {"ground_truth": "A"}}, {}, "chat"),
        ({"prompt": CHAT[:1], "reward_model": {"ground_truth": "1"}, "extra_info": {"answer": "A"}}, {}, "chat"),
        ({"x": {"q": "Q"}, "y": "A"}, {"prompt_key": "x.q", "label_key": "y"}, "strings"),
        ({"prompt": "Q", "y": "A"}, {"label_key": "y"}, "strings"),
        ({"dialogue": CHAT}, {"prompt_key": "dialogue"}, "chat"),
        ({"messages": CHAT, "question": "x", "answer": "y"}, {"prompt_key": "messages"}, "chat"),
    ],
)
def test_every_layout_gives_the_same_conversation(columns, data, form):
    conversation = demonstration(columns, **data)
    assert (conversation.messages, conversation.tools, conversation.form) == (CHAT, None, form)


@pytest.mark.parametrize(("key", "data"), [("text", {}), ("body", {"prompt_key": "body", "label_key": "body"})])
def test_a_document_gets_no_system_prompt(key, data):
    conversation = demonstration({key: "A"}, system_prompt="S", **data)
    assert (conversation.messages, conversation.form) == ([assistant("A")], "document")


def test_keys_spelled_as_in_a_spreadsheet_keep_alpacas_input():
    columns = {"Instruction": "Do", "Input": "this", "Output": "A"}
    assert demonstration(columns, prompt_key="Instruction", label_key="Output") == demonstration(columns)


def test_a_context_may_be_left_out_on_purpose_or_be_in_the_prompt():
    columns = {"question": "Q", "context": "C", "answer": "A"}
    assert demonstration(columns, prompt_key="question", label_key="answer").messages == CHAT
    assert demonstration(columns | {"context": "Q"}).messages == CHAT


def test_older_names_for_tools_and_reasoning_are_read():
    function = {"name": "f", "parameters": {}}
    reply = assistant("A", reasoning_content="", reasoning="Hm.")
    conversation = demonstration({"messages": [user("Q"), reply], "functions": [function]})
    assert conversation.tools == [{"type": "function", "function": function}]
    assert conversation.messages[-1]["reasoning_content"] == "Hm."
    assert demonstration({"messages": CHAT, "functions": ["def f(): ..."]}).tools is None


@pytest.mark.parametrize("keys", [("question", "answer"), ("instruction", "output"), ("prompt", "completion")])
def test_a_label_is_for_the_prompt_with_its_reply(keys):
    columns = dict(zip(keys, "QA", strict=True))
    assert read(read_labelled, columns | {"label": 1}).conversations[0].messages == CHAT
    with pytest.raises(UserError, match="is empty"):
        read(read_labelled, columns | {"stars": " "}, label_key="stars")
    assert read(read_labelled, columns, label_key=keys[1]).conversations[0].messages == CHAT[:1]


def test_alpaca_joins_its_input_and_learns_its_history():
    columns = {"instruction": "Do", "input": "this", "output": 4, "system": "S", "history": [["Q", "A"]]}
    assert demonstration(columns, system_prompt="other").messages == [
        system("S"),
        *CHAT,
        user("Do\nthis"),
        assistant("4"),
    ]


def test_only_the_completion_is_learnt():
    messages = demonstration({"prompt": [*CHAT, user("R")], "completion": [assistant("B")]}).messages
    assert messages == [user("Q"), assistant("A", learn=False), user("R"), assistant("B")]


def test_weights_reasoning_and_settings_are_kept():
    messages = [user("Q"), assistant("A", weight=0), user("R"), assistant("B", learn=True, reasoning_content="hm")]
    conversation = demonstration(
        {"messages": messages, "enable_thinking": "False"},
        system_prompt="S",
        template_kwargs={"enable_thinking": True, "effort": "low"},
    )
    assert conversation.messages == [system("S"), user("Q"), assistant("A", learn=False), *messages[2:]]
    assert conversation.template_kwargs == {"enable_thinking": False, "effort": "low"}


def test_every_turn_keeps_its_reasoning_and_weight_through_parquet(tmp_path):
    messages = [user("Q"), assistant("A", reasoning_content="one"), user("R"), assistant("B", reasoning_content="two")]
    rows = [{"messages": messages}, {"messages": [user("Q"), assistant("A", weight=0), user("R"), assistant("B")]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    records = open_table(f"{tmp_path}/rows.parquet").read([0, 1])
    thinking, weighted = (read_demonstration(record, DataConfig()).conversations[0].messages for record in records)
    assert thinking == messages
    assert weighted == [user("Q"), assistant("A", learn=False), user("R"), assistant("B")]


def test_tool_calls_read_alike_from_openai_and_sharegpt():
    tool, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1}}
    tools, result = [{"type": "function", "function": tool}], {"role": "tool", "content": "1"}
    openai = [user("Q"), assistant(None, tool_calls=[{"function": call | {"arguments": '{"a": 1}'}}]), result]
    sharegpt = [shared("human", "Q"), shared("function_call", json.dumps(call)), shared("observation", "1")]
    conversation = demonstration({"messages": openai, "tools": tools})
    assert conversation == demonstration({"conversations": sharegpt, "tools": json.dumps([tool])})
    assert conversation.messages[1:] == [assistant("", tool_calls=[{"type": "function", "function": call}]), result]
    assert conversation.tools == tools


@pytest.mark.parametrize("text", ["[1, 2]", '{"role": "admin"}', "<image> tag", " 007 "])
def test_text_stays_text(text):
    reply = json.dumps(CHAT)
    assert demonstration({"prompt": text, "completion": reply}).messages == [user(text), assistant(reply)]


@pytest.mark.parametrize(
    ("given", "source"),
    [
        ("cat.png", "/data/cat.png"),
        ({"bytes": None, "path": "/pets/cat.png"}, "/pets/cat.png"),
        ("file:///pets/cat.png", "/pets/cat.png"),
        ("https://example.com/cat.png", "https://example.com/cat.png"),
        ({"bytes": PIXELS, "path": "cat.png"}, PIXELS),
        (ENCODED, PIXELS),
        (f"data:image/jpeg;base64,{ENCODED}", PIXELS),
    ],
)
def test_every_way_to_give_an_image_makes_the_same_part(given, source):
    question = part("text", "Q")
    for content, columns in [
        ("<image>Q", {"images": [given]}),
        ("Q", {"image": given}),
        ([{"type": "image"}, question], {"images": [given]}),
        ([part("image", given), question], {}),
        ([part("image_url", {"url": given}), question], {"images": None}),
    ]:
        messages = demonstration({"messages": [user(content), assistant("A")], **columns}).messages
        assert messages == [user([part("image", source), question]), assistant("A")]


def test_markers_take_their_columns_in_order():
    sound = part("input_audio", {"data": ENCODED, "format": "wav"})
    messages = [user("<image><video>"), assistant("A"), user(["<audio><image>", sound]), assistant("B")]
    columns = {"messages": messages, "images": '["a", "b"]', "videos": [["1", "2"]], "audios": ["c.wav"]}
    assert demonstration(columns).media == [
        part("image", "/data/a"),
        part("video", ["/data/1", "/data/2"]),
        part("audio", "/data/c.wav"),
        part("image", "/data/b"),
        part("audio", PIXELS),
    ]


TURNS = [*CHAT, user("R")]
WHOLE = {"chosen": [*TURNS, assistant("yes")], "rejected": [*TURNS, assistant("no")]}


@pytest.mark.parametrize(
    "columns",
    [
        WHOLE,
        WHOLE | {"prompt": "R", "messages": WHOLE["chosen"]},
        {side: json.dumps(messages) for side, messages in WHOLE.items()},
        {"prompt": TURNS, "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": TURNS, "chosen": "yes", "rejected": "no"},
        {"conversations": TURNS, "chosen": shared("gpt", "yes"), "rejected": shared("gpt", "no")},
        {"instruction": "R", "history": [["Q", "A"]], "chosen": "yes", "rejected": "no"},
    ],
)
def test_every_form_of_pair_learns_the_last_message_alone(columns):
    assert [conversation.messages for conversation in read(read_pair, columns).conversations] == [
        [user("Q"), assistant("A", learn=False), user("R"), assistant(reply)] for reply in ("yes", "no")
    ]


@pytest.mark.parametrize(
    ("prompt", "context", "form"), [({"prompt": "Q"}, [user("Q")], "strings"), ({}, [], "document")]
)
def test_a_pair_of_plain_strings(prompt, context, form):
    chosen, rejected = read(read_pair, prompt | {"chosen": "yes", "rejected": "no"}).conversations
    assert (chosen.messages, rejected.messages) == ([*context, assistant("yes")], [*context, assistant("no")])
    assert chosen.form == rejected.form == form


@pytest.mark.parametrize(
    ("columns", "data", "messages", "label"),
    [
        ({"text": "Q", "label": 0}, {}, CHAT[:1], 0),
        ({"sentence": "Q", "labels": []}, {}, CHAT[:1], []),
        ({"review": "Q", "stars": "4.5"}, {"prompt_key": "review", "label_key": "stars"}, CHAT[:1], "4.5"),
        ({"messages": CHAT, "label": "good"}, {}, CHAT, "good"),
        ({"prompt": "Q", "completion": "A", "label": False}, {}, CHAT, False),
    ],
)
def test_a_label_comes_as_it_is(columns, data, messages, label):
    example = read(read_labelled, columns, **data)
    assert ([conversation.messages for conversation in example.conversations], example.label) == ([messages], label)


@pytest.mark.parametrize(
    ("reader", "columns", "cause"),
    [
        (read_demonstration, {"x": "Q", "y": "A"}, "Its columns: x, y.*data.prompt_key"),
        (read_demonstration, {"messages": CHAT, "question": "Q", "answer": "B"}, "messages or as question . answer"),
        (read_demonstration, {"prompt": "Q", "completion": None, "text": "T"}, "'completion' is empty"),
        (read_demonstration, {"Instruction": "Q", "Output": " ", "text": "T"}, "'output' is empty"),
        (read_demonstration, {"prompt": str(CHAT[:1]), "completion": "A"}, "prompt looks like messages"),
        (read_demonstration, {"prompt": json.dumps(CHAT)[:-3], "completion": "A"}, "prompt looks like messages"),
        (read_demonstration, {"prompt": json.dumps([shared("usr", "Q")]), "completion": "A"}, "Did you mean user"),
        (read_demonstration, {"question": "Q", "context": "C", "answer": "A"}, "would leave out its context"),
        (read_demonstration, {"messages": CHAT[:1]}, "no reply to learn"),
        (read_demonstration, {"messages": [user("Q"), assistant("A", weight=0)]}, "no reply to learn"),
        (read_demonstration, {"messages": [user("Q"), assistant("A", weight=0.5)]}, "message 2: weight must be"),
        (read_demonstration, {"messages": str(CHAT)}, "must be a list of messages"),
        (read_demonstration, {"messages": [shared("function_call", "{")]}, "tool call must be"),
        (read_demonstration, {"messages": [user([{"type": "file"}]), assistant("A")]}, "a part of a message"),
        (read_demonstration, {"messages": CHAT, "tools": "add"}, "tools must be"),
        (read_demonstration, {"text": "\ud83d"}, "half of a character"),
        (read_demonstration, {"text": "<image><image>", "images": ["a"]}, "2 <image> markers.*1 image"),
        (read_demonstration, {"text": "<image>", "images": []}, "1 <image> markers.*0 images"),
        (read_demonstration, {"text": "T", "image": "data:image/png;base64,A"}, "valid base64"),
        (read_pair, {"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
        (read_pair, {"prompt": "Q", "chosen": "A"}, "both chosen and rejected"),
        (read_pair, {"chosen": CHAT, "rejected": [user("R"), assistant("B")]}, "only in their last message"),
        (read_pair, {"chosen": CHAT, "rejected": CHAT[:1]}, "rejected must end with an assistant"),
        (read_pair, {"task": "Q", "chosen": "yes", "rejected": "no"}, "found no prompt"),
        (read_labelled, {"text": "Q"}, "found no label"),
        (read_labelled, {"text": "Q", "sentence": "R", "label": 1}, "text or sentence"),
    ],
)
def test_a_broken_or_ambiguous_row_is_named(reader, columns, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, row 7.*{cause}"):
        read(reader, columns)


@pytest.mark.parametrize(
    ("name", "reader", "rows"),
    [
        ("gsm8k.jsonl", read_demonstration, 300),
        ("alpaca.json", read_demonstration, 20),
        ("sharegpt_tools.json", read_demonstration, 20),
        ("sharegpt_pairs.json", read_pair, 10),
    ],
)
def test_the_public_files_read_as_they_are(public_file, name, reader, rows):
    path = str(public_file(name))
    table = open_table(path)
    examples = [reader(record, DataConfig()) for record in table.read(range(len(table)))]
    assert len(examples) == len(read_rows(path, None, None)) == rows
    assert {chat.messages[-1]["role"] for example in examples for chat in example.conversations} == {"assistant"}


@pytest.mark.parametrize(
    ("columns", "prompt", "label"),
    [
        ({"question": "Q", "answer": "A"}, "Q", "A"),
        ({"prompt": "Q", "question": "other", "label": 0, "answer": "A"}, "Q", 0),
        ({"conversations": [shared("human", "Q"), shared("gpt", "A")]}, [user("Q")], "A"),
        ({"prompt": json.dumps([user("Q")]), "reward_model": '{"ground_truth": "A"}'}, [user("Q")], "A"),
        ({"Instruction": "Do", "Input": "this", "Label": "A"}, "Do\nthis", "A"),
        ({"prompt": [user("Q"), assistant("Well,")]}, [user("Q"), assistant("Well,")], None),
        ({"problem": "<image>Q", "images": ["/a.png"]}, [user([part("image", "/a.png"), part("text", "Q")])], None),
    ],
)
def test_an_rl_row_finds_its_prompt_and_label(tmp_path, columns, prompt, label):
    (tmp_path / "rows.json").write_text(json.dumps([columns]))
    [row] = pickle.loads(pickle.dumps(read_rows(f"{tmp_path}/rows.json", None, None)))
    assert (row.prompt, row.label, row.columns) == (prompt, label, columns)


def test_an_rl_row_with_two_prompts_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("question;problem\nQ;R\n")
    with pytest.raises(UserError, match="row 2: the prompt could be question or problem"):
        read_rows(f"{tmp_path}/rows.csv", None, None)


def test_reward_workers_import_rows_without_anything_heavy():
    script = "import sys, relax_core.data.rows; print({'torch', 'transformers', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
