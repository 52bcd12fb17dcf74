from importlib.metadata import EntryPoint

import pytest

from relax_core.cli import main

PLUGIN = """
from relax_core import Component, hookimpl
from relax_core.interfaces.command import Command


class Count(Command):
    def add_arguments(self, parser):
        parser.add_argument("settings", nargs="*")
        parser.add_argument("--plus", type=int)

    def run(self, arguments):
        return len(arguments.settings) + arguments.plus


@hookimpl
def relax_commands():
    broken = Component("broken", "nowhere:Nothing", "does not load")
    return [Component("count", Count, "counts 100% of its words"), Component("hooks", Count, "is taken"), broken]
"""


@pytest.fixture(autouse=True)
def only_this_plugin(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("relax_core.registry.entry_points", lambda group: [EntryPoint("mine", "counting", group)])


def test_a_plugin_adds_a_command_but_replaces_none(capsys):
    assert main(["count", "a", "--plus", "40", "b"]) == 42
    assert main(["hooks"]) == 0
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "counts 100% of its words" in capsys.readouterr().out.partition("usage:")[2]


@pytest.mark.parametrize(("command", "cause"), [("serve", "package relax-genrm"), ("broken", "does not load")])
def test_a_missing_or_broken_command_says_why(command, cause, capsys):
    assert main([command]) == 2
    assert cause in capsys.readouterr().err
