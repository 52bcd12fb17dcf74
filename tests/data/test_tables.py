import csv
import gc
import io
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from stat import S_ISREG

import pyarrow
import pyarrow.parquet
import pytest

from relax_core import UserError
from relax_core.data.formats import text as text_format
from relax_core.data.tables import open_table

TEXTS = ["café, or; tea\t?", 'two\n\nlines, "quoted"', "007", "NA", " ]}, \u2028 ", "long " * 30_000]
ROWS = [{"prompt": text, "label": str(number)} for number, text in enumerate(TEXTS)]


def as_lines(rows, **style):
    return "".join(json.dumps(row, ensure_ascii=False, **style) + "\n" for row in rows)


def as_csv(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FILES = {
    "lines.jsonl": as_lines(ROWS),
    "lines.json": as_lines(ROWS),
    "spread.json": as_lines(ROWS, indent=2),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "comma.csv": as_csv(ROWS),
    "semicolon.csv": as_csv(ROWS, ";"),
    "hinted.csv": "sep=;\n" + as_csv(ROWS, ";"),
    "pipe.csv": as_csv(ROWS, "|"),
    "tab.csv": as_csv(ROWS, "\t"),
    "tab.TSV": as_csv(ROWS, "\t"),
}
SAVED = {
    "clean": str,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\ufeff\n \n" + text + "\n\n",
    "no last newline": lambda text: text.removesuffix("\n"),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path, row_group_size=300)
        else:
            path.write_text({"jsonl": as_lines, "json": json.dumps, "csv": as_csv}[path.suffix[1:]](content))
        return str(path)

    return write


def columns(table):
    return [record.columns for record in table.read(range(len(table)))]


def numbered(start, stop):
    return [{"n": str(number)} for number in range(start, stop)]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_every_spelling_of_a_file_gives_the_same_rows(write, name, saved):
    assert columns(open_table(write(name, SAVED[saved](FILES[name])))) == ROWS


def test_spaces_after_separators_are_dropped_only_if_the_header_has_them(write):
    assert columns(open_table(write("a.csv", 'a, b\n1, "x, y"\n'))) == [{"a": "1", "b": "x, y"}]
    assert columns(open_table(write("b.csv", "a,b\n, x\n"))) == [{"a": None, "b": " x"}]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_rows_come_in_the_order_asked_with_their_places_and_sizes(write, tmp_path, suffix):
    rows = [{"text": "x" * (number + 1)} for number in range(1000)]
    path, asked = write(f"rows.{suffix}", rows), [999, 0, 256, 300, 0]
    table = open_table(path)
    first = 2 if suffix == "csv" else 1
    assert table.read(asked) == [(f"{path}, row {index + first}", rows[index], tmp_path) for index in asked]
    assert table.sizes(asked).tolist() == pytest.approx(asked, abs=20)
    assert table.read([]) == []
    with pytest.raises(IndexError):
        table.read([1000])


def test_parquet_keeps_bytes_and_gives_no_message_the_keys_of_another(write):
    rows = [
        {"image": {"bytes": b"\xff\x00" * size}, "messages": [{key: "text"}]} for size, key in [(1, "a"), (500, "b")]
    ]
    table = open_table(write("rows.parquet", rows))
    assert columns(table) == rows
    assert table.sizes([0, 1]).tolist() == [6, 1004]


@pytest.mark.parametrize(
    ("bounds", "start", "stop"), [("", 0, 9), ("@[2:7]", 2, 7), ("@[:99]", 0, 9), ("@[-2:]", 7, 9)]
)
def test_a_glob_is_sorted_and_a_slice_runs_across_its_files(write, tmp_path, bounds, start, stop):
    write("part-2.csv", numbered(6, 9))
    write("part-0.jsonl", numbered(0, 3))
    write("part-1.jsonl", "")
    write("part-1.parquet", numbered(3, 6))
    assert columns(open_table(f"{tmp_path}/part-*{bounds}")) == numbered(start, stop)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_table_is_small_when_pickled_and_serves_forked_workers(write, suffix):
    table = open_table(write(f"rows.{suffix}", numbered(0, 2000)))
    assert len(pickle.dumps(table)) < 2000
    batches = [range(start, 2000, 50) for start in range(8)]
    expected = [table.read(batch) for batch in batches]
    # multiprocessing's Pool ends its workers by SIGTERM, which one that has inherited a handler can miss.
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(table.read, batches)) == expected


def test_a_table_can_be_unpickled_in_an_unrelated_process(write):
    pickled = pickle.dumps(open_table(write("rows.csv", numbered(0, 9)) + "@[4:]"))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).read([1])[0].columns)"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled) == b"{'n': '5'}\n"


def test_a_killed_process_leaves_no_file_behind(write, tmp_path):
    path = write("rows.parquet", numbered(0, 9))
    script = f"from relax_core.data.tables import *; table = open_table({path!r}); print(len(table)); input()"
    environment = os.environ | {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    command = [sys.executable, "-u", "-c", script]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"9"
        process.kill()
    assert os.listdir(tmp_path) == ["rows.parquet"]


def open_files():
    """By inode, and with no sockets: other tests' threads may close theirs at any time."""
    files = Counter()
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            if S_ISREG((about := os.fstat(int(descriptor))).st_mode):
                files[about.st_dev, about.st_ino] += 1
    return files


def test_many_files_and_slices_hold_two_descriptors_until_dropped(write, tmp_path):
    for number in range(20):
        write(f"{number:02}.parquet", numbered(number, number + 1))
    gc.collect()
    before = open_files()
    head, tail = open_table(f"{tmp_path}/*@[:5]"), open_table(f"{tmp_path}/*@[5:]")
    assert columns(head) + columns(tail) == numbered(0, 20)
    assert (open_files() - before).total() == 2
    del head, tail
    assert not open_files() - before


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_opening_does_not_hold_the_file(write, suffix):
    path = write(f"rows.{suffix}", [{"text": "x" * 2000}] * 2000)
    tracemalloc.start()
    open_table(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_an_edited_file_is_indexed_again_and_an_open_table_notices(write):
    before = open_table(write("rows.jsonl", numbered(0, 3)))
    assert columns(open_table(write("rows.jsonl", numbered(8, 12)))) == numbered(8, 12)
    with pytest.raises(UserError, match="changed while"):
        before.read([0])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": }\n', "row 3 is not valid JSON"),
        ("a.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}", "row 1 .*nested too deeply"),
        ("a.json", '[{"a": 1}, {"a": ' + "[" * 10**6, "row 2 .*nested too deeply"),
        ("a.json", '[{"a": 1}, {"a": }]', "row 2 is not valid JSON"),
        ("a.json", '[{"a": 1}, "text"]', "row 2 must be a JSON object"),
        ("a.json", '[{"a": 1}, {"a": 2},', "row 2 .*cut off"),
        ("a.jsonl", '```json\n{"a": 1}\n', "row 1 is not valid JSON near '```json'"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "a,b\n1,2\n1,2,3\n", "row 3 has 3 cells"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', "row 2 is not valid CSV"),
        ("a.csv", "a,a\n1,2\n", "two columns are named 'a'"),
        ("a.parquet", "text", "Cannot read"),
        ("a.doc", "text", "must end in"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_named_each_time(write, name, text, cause):
    for _ in range(2):
        with pytest.raises(UserError, match=cause) as raised:
            columns(open_table(write(name, text)))
        assert name in str(raised.value)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_row_over_the_size_limit_is_refused(write, monkeypatch, suffix):
    monkeypatch.setattr(text_format, "MAX_ROW_CHARACTERS", 2**20)
    with pytest.raises(UserError, match=r"row \d is over the limit of 1 MiB"):
        open_table(write(f"rows.{suffix}", [{"a": "x"}, {"a": "x" * 2**20}]))


@pytest.mark.parametrize(
    ("path", "cause"),
    [("a.jsonl@[5:]", "it has 3"), ("a.jsonl@[1]", "start:end"), ("*.csv", "no data file"), ("", "is a folder")],
)
def test_a_bad_path_says_why(write, tmp_path, path, cause):
    write("a.jsonl", numbered(0, 3))
    with pytest.raises(UserError, match=cause):
        open_table(f"{tmp_path}/{path}")
