import json
import subprocess
import sys

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

MEASURE = """
import json, random, re, sys, time
from relax_core.data.tables import open_table

start = time.perf_counter()
table = open_table(sys.argv[1])
opened = time.perf_counter()
for _ in range(100):
    indices = random.sample(range(len(table)), 100)
    assert [record.get("completion") for record in table.read(indices)] == [f"Answer {index}" for index in indices]
row_time = (time.perf_counter() - opened) / 10_000
status = open("/proc/self/status").read()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) // 1024
print(json.dumps({"open_s": round(opened - start, 1), "row_us": round(row_time * 1e6), "peak_mb": peak}))
"""


def write_rows(path, count):
    rows = ({"prompt": f"Question {n}: " + "some words " * 20, "completion": f"Answer {n}"} for n in range(count))
    if path.suffix in (".csv", ".parquet"):
        write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
        write(pyarrow.Table.from_pylist(list(rows)), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(list(rows)))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_million_rows_open_in_seconds_with_the_memory_of_a_tenth(tmp_path, suffix):
    path, figures = tmp_path / f"rows.{suffix}", {}
    for count in (100_000, 1_000_000):
        write_rows(path, count)
        figures[count] = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, path]))
        print(f"\n{suffix}, {count} rows, {path.stat().st_size >> 20} MB: {figures[count]}", end="")
        path.unlink()
    assert figures[1_000_000]["open_s"] < 30
    assert figures[1_000_000]["peak_mb"] < figures[100_000]["peak_mb"] + 10
