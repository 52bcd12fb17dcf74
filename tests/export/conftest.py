import json

import pytest


@pytest.fixture
def run_settings(tiny, tmp_path):
    rows = [{"prompt": f"{a} plus {a}?", "response": str(a + a), "label": ["even", "odd"][a % 2]} for a in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        "task.name=sft", f"model.path={tiny()}", "model.dtype=float32", "model.compile=false", "task.batch_size=4",
        f"data.path={tmp_path}/rows.jsonl", "optim.lr=0.003", "run.steps=2", f"run.dir={tmp_path}/run",
    ]  # fmt: skip
