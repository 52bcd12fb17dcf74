from dataclasses import dataclass
from typing import Any

import pytest

from relax_core import UserError, option
from relax_core.config_parser import dump_config, load_config, parse_options

CLEAN = "model:\n  path: acme/model\ndata:\n  system_prompt: Réponds\noptim:\n  lr: 2e-5\n"
AWKWARD_TEXT = ["${x}", r"\${x}", r"\\${x} \boxed{}", "${", "a\t${x} \nb", "1e-5", "no", "é"]


@dataclass
class Options:
    text: str = option("", "Any text.")
    kwargs: dict[str, Any] = option({}, "Anything.")


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_overrides_win_over_the_file_and_later_ones_over_earlier(load):
    config = load(CLEAN, "optim.lr=1", "optim.lr=3e-4")
    assert (config.optim.lr, config.model.path) == (3e-4, "acme/model")


@pytest.mark.parametrize(
    "text", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), f"---\n\n{CLEAN}\n", CLEAN + "run:\n  # steps: 3\n"]
)
def test_a_file_as_editors_save_it_equals_the_clean_one(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("  lr", "\tlr"), r"line 6: '\tlr: 2e-5'"),
        ("model:\n  path:\xa0a\n  compile: false\n", r"line 2: '  path:\xa0a'"),
        (CLEAN + "model:\n  compile: false\n", "duplicate key"),
        (CLEAN.replace("optim", "optimm"), "Unknown key optimm. Did you mean optim?"),
        ("- model\n", "not a list"),
        ("", "model.path is required"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(UserError) as raised:
        load(text)
    assert cause in str(raised.value)


def test_another_encoding_is_refused_with_the_fix(load):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(CLEAN, encoding="utf-16")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.lora.rnak=4", "Unknown key model.lora.rnak. Did you mean rank?"),
        ("data.mix.a.wieght=2", "Unknown key data.mix.a.wieght. Did you mean weight?"),
        ("run.steps=many", "run.steps: Value 'many'"),
        ("run.steps=0", "run.steps must be at least 1"),
        ("optim.lr=.nan", "optim.lr must be a finite number"),
        ("optim.schedule=cosin", "Did you mean cosine?"),
        ("reward=math", "reward.name="),
        ("data.system_prompt=Note: be brief", "Put quotes around it"),
        ("run.dir=${run.nmae}", "run.nmae"),
    ],
)
def test_a_bad_override_is_refused_with_its_cause(load, override, cause):
    with pytest.raises(UserError) as raised:
        load(CLEAN, override)
    assert cause in str(raised.value)


def test_a_model_path_may_start_at_home(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(CLEAN, "model.path=~/model").model.path == str(tmp_path / "model")


def test_component_options_are_resolved_once(load):
    config = load(CLEAN, r"reward.kwargs.literal=\${x}", "reward.kwargs.steps=${run.steps}", "run.steps=7")
    assert parse_options(Options, config.reward).kwargs == {"literal": "${x}", "steps": 7}


@pytest.mark.parametrize("text", AWKWARD_TEXT)
def test_component_options_keep_their_text(text):
    values = {"text": text, "kwargs": {"nested": [{"text": text}]}}
    assert parse_options(Options, values) == Options(**values)


@pytest.mark.parametrize("text", AWKWARD_TEXT)
def test_a_dumped_config_loads_again(load, text):
    config = load(CLEAN, "data.mix.a.path=a.jsonl")
    config.data.system_prompt, config.reward = text, {"kwargs": {"texts": [text]}}
    assert load(dump_config(config)) == config
