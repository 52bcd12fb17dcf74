import json

import pytest


@pytest.fixture
def write(tmp_path):
    def write_rows(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_rows


@pytest.fixture
def chats():
    """Of one to three turns, and of uneven lengths."""
    return [
        [
            message
            for turn in range(1 + row % 3)
            for message in (
                {"role": "user", "content": f"{row} plus {turn}?"},
                {"role": "assistant", "content": f"{row + turn}" + "!" * (row * 7 % 11)},
            )
        ]
        for row in range(22)
    ]


@pytest.fixture
def run_settings(tiny, tmp_path, write, chats):
    rows = write([{"messages": messages} for messages in chats], "chats.jsonl")
    return [
        "task.name=sft", f"model.path={tiny()}", "model.dtype=float32", "model.compile=false", f"data.path={rows}",
        "task.batch_size=8", "optim.lr=0.003", f"run.dir={tmp_path}/run",
    ]  # fmt: skip
