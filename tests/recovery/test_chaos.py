import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_killed_runs_end_equal_to_unbroken_ones(tmp_path):
    command = [sys.executable, Path(__file__).with_name("chaos.py"), tmp_path / "runs", "--kills=3", "--seed=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "3 of 3 killed runs ended equal" in result.stdout, result.stdout + result.stderr
