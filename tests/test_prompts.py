import json

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers.processors import TemplateProcessing

from relax_core import UserError
from relax_core.config import Config, DataConfig, EvalConfig, RolloutConfig
from relax_core.data.order import RowOrder
from relax_core.data.prompts import PromptEncoder, PromptRows
from relax_core.data.rows import Row, read_rows
from relax_core.interfaces.bridge import ModelInfo
from relax_core.testing.tiny import CHATML, VOCAB_SIZE, tiny_tokenizer

BOS = "<|endoftext|>"
CLEAN = '{"prompt": "café?", "label": 1}\n{"prompt": "tea?", "label": 0}\n'


def user(text):
    return [{"role": "user", "content": text}]


def encoder_for(tokenizer, context_length=None, **data):
    config = Config(data=DataConfig(**data), rollout=RolloutConfig(max_tokens=10))
    return PromptEncoder(config, ModelInfo(tokenizer, frozenset(), context_length, VOCAB_SIZE))


def texts(tokenizer, rows, **data):
    return [tokenizer.decode(prompt.ids) for prompt in encoder_for(tokenizer, **data).encode(rows)]


@pytest.fixture
def read(tmp_path):
    def read(text, label_key=None, encoding="utf-8"):
        (tmp_path / "rows.jsonl").write_bytes(text.encode(encoding))
        return read_rows(str(tmp_path / "rows.jsonl"), "prompt", label_key)

    return read


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("form", [str, user])
def test_strings_and_messages_give_the_same_prompts_from_either_format(tmp_path, suffix, form):
    records = [{"prompt": form(text), "label": label} for label, text in enumerate(["café?", "tea?"])]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    rows = read_rows(str(path), "prompt", None)
    assert [row.label for row in rows] == [0, 1]
    assert texts(tiny_tokenizer(), rows) == [
        f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in ["café?", "tea?"]
    ]


@pytest.mark.parametrize(
    "text", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", "\n \n"), CLEAN.rstrip()]
)
def test_a_file_as_editors_save_it_gives_the_same_rows(read, text):
    assert [(row.prompt, row.label) for row in read(text)] == [("café?", 1), ("tea?", 0)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",}', "not valid JSON"),
        ("[", "not valid JSON"),
        ('[{"prompt": "a"}]', "must be a JSON object"),
        ('{"prompt": " ", "label": 1}', "the prompt is empty"),
        ('{"prompt": 5, "label": 1}', "text or a list of messages"),
        ('{"prompt": "a", "label": NaN}', "null or NaN"),
        ('{"prompt": [{"role": "usr", "content": "a"}]}', "'usr'. Did you mean user"),
        ('{"prompt": [{"speaker": "human", "text": "a"}]}', "role and content"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, line, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, row 4.*{cause}"):
        read(f"{CLEAN}\n{line}\n", "label")


def test_another_encoding_is_refused_with_the_fix(read):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read(CLEAN, encoding="cp1252")


def test_a_file_that_is_not_parquet_is_named(tmp_path):
    (tmp_path / "rows.parquet").write_text(CLEAN)
    with pytest.raises(UserError, match=r"Cannot read .*rows\.parquet"):
        read_rows(str(tmp_path / "rows.parquet"), "prompt", None)


@pytest.mark.parametrize(
    ("template", "prompt", "data"),
    [
        ("{{ bos_token }}" + CHATML, "hi", {}),
        ("{{ bos_token }}" + CHATML, user("hi"), {}),
        ("{{ bos_token }}" + CHATML, "hi", {"chat_template": False}),
        (None, "hi", {}),
        (None, BOS + "hi", {}),
    ],
)
def test_a_prompt_has_exactly_one_bos(template, prompt, data):
    tokenizer = tiny_tokenizer(template)
    tokenizer.bos_token = BOS
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    [text] = texts(tokenizer, [Row(prompt)], **data)
    assert text.startswith(BOS) and text.count(BOS) == 1


def test_raw_text_gets_no_bos_from_a_tokenizer_that_adds_none():
    tokenizer = tiny_tokenizer(None)
    tokenizer.bos_token = BOS
    assert texts(tokenizer, [Row("hi")]) == ["hi"]


def test_messages_need_a_chat_template():
    with pytest.raises(UserError, match="no chat template"):
        texts(tiny_tokenizer(None), [Row(user("hi"))])


@pytest.mark.parametrize("limit", [{"max_prompt_tokens": 4}, {"context_length": 14}])
def test_overlong_prompts_are_left_out_and_counted(limit):
    rows = [Row("a" * length) for length in (5, 4, 9, 1)]
    encoder = encoder_for(tiny_tokenizer(None), **limit)
    assert [len(prompt.ids) for prompt in encoder.encode(rows)] == [4, 1]
    assert encoder.overlong == [rows[0], rows[2]]
    with pytest.raises(UserError, match="longer than 4 tokens"):
        encoder.encode(rows[:1])


def test_no_copy_of_a_held_out_prompt_is_trained_on(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"q{number % 10}"}) + "\n" for number in range(20)))
    rows = PromptRows.read(Config(data=DataConfig(path=str(path)), eval=EvalConfig(holdout=3)))
    assert (len(rows.held_out), len(rows.train[""])) == (3, 14)
    assert not {row.prompt for row in rows.held_out} & {row.prompt for row in rows.train[""]}


def order(seed):
    return RowOrder({"": range(20)}, {"": 1}, seed)


def test_each_row_comes_once_an_epoch_in_a_new_order():
    visits, rows = zip(*order(0).take(40), strict=True)
    assert visits == tuple(range(40))
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))
    assert rows[:20] != rows[20:]


def test_the_order_depends_on_the_seed_alone():
    piecemeal = order(0)
    assert [visit for count in (7, 1, 30, 12) for visit in piecemeal.take(count)] == order(0).take(50)
    assert order(1).take(50) != order(0).take(50)


def test_every_step_holds_the_sources_in_proportion():
    mixed = RowOrder({"a": "a" * 5, "b": "b" * 9}, {"a": 3, "b": 1}, seed=0)
    assert all(sorted(row for _, row in mixed.take(4)) == list("aaab") for _ in range(10))
