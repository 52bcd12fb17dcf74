import sys

import pytest

from relax_core import UserError
from relax_core.data.tables import open_table


def test_without_s3fs_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UserError, match=r"pip install 'relax-core\[s3\]'"):
        open_table("s3://relax/a.jsonl")
