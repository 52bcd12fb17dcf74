import json
import tomllib
import zipfile
from pathlib import Path

import pytest

from relax_core.cli import main
from relax_core.hookspecs import HOOKS
from relax_core.scaffold import KINDS
from relax_core.testing.tiny import write_tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def installed(sandbox):
    for kind in KINDS:
        sandbox.relax("new-plugin", kind, f"my_{kind}")
    packages = [sandbox.folder / f"relax-my-{kind}".replace("_", "-") for kind in KINDS]
    sandbox.install(*packages)
    return packages


@pytest.mark.parametrize("kind", KINDS)
def test_it_writes_a_package_that_uses_only_the_public_api(here, kind):
    assert main(["new-plugin", kind.replace("_", "-"), "top-2"]) == 0
    project = tomllib.loads((here / "relax-top-2/pyproject.toml").read_text())["project"]
    assert (project["name"], project["entry-points"]) == ("relax-top-2", {"relax": {"top-2": "relax_top_2"}})
    sources = list(here.rglob("*.py"))
    assert len(sources) == 4
    for source in sources:
        compile(source.read_text(), source, "exec")
        assert "relax_core.builtin" not in source.read_text()


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("estimater", "mine", "Did you mean estimator?"),
        ("estimator", "grpo", "already registered by relax-core"),
        ("estimator", "core", "relax_core is already installed"),
        ("estimator", "x" * 300, "Cannot write"),
        *[("engine", name, "cannot name a plugin") for name in ("", "2fast", "Mine", "a b", "a/b", "../up", "end_")],
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(here, capsys, kind, name, message):
    assert main(["new-plugin", kind, name]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(here.iterdir())


def test_an_existing_folder_is_left_alone(here, capsys):
    (here / "relax-mine").mkdir()
    assert main(["new-plugin", "estimator", "mine"]) == 2
    assert "relax-mine already exists" in capsys.readouterr().err
    assert not list((here / "relax-mine").iterdir())


def test_it_does_not_import_torch(sandbox):
    script = "import sys, relax_core.cli as c; print(c.main(['new-plugin', 'engine', 'light']), 'torch' in sys.modules)"
    assert sandbox.python("-c", script).splitlines()[-1] == "0 False"


def test_the_manual_shows_the_estimator_that_is_written(here):
    main(["new-plugin", "estimator", "limited"])
    assert (here / "relax-limited/relax_limited/estimator.py").read_text() in (ROOT / "docs/plugins.md").read_text()


@pytest.mark.slow
def test_the_wheel_holds_the_templates(sandbox):
    sandbox.python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", "wheels", ROOT)
    [wheel] = (sandbox.folder / "wheels").iterdir()
    templates = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("relax_core/scaffold/templates/*/*")}
    with zipfile.ZipFile(wheel) as archive:
        assert set() < templates < set(archive.namelist())


@pytest.mark.slow
def test_each_is_listed_once_installed(sandbox, installed):
    listing = json.loads(sandbox.relax("hooks", "--json"))
    for kind in KINDS:
        packages = {row["name"]: row["package"] for row in listing[HOOKS[kind]]}
        assert packages[f"my_{kind}"] == f"relax-my-{kind}".replace("_", "-")


@pytest.mark.slow
def test_their_own_tests_pass(sandbox, installed):
    assert " passed" in sandbox.pytest(*installed)


@pytest.mark.slow
def test_they_train_together(sandbox, installed):
    model = write_tiny_model(sandbox.folder / "model")
    # The dialect is left out: it is for another chat template than the tiny model's.
    chosen = [f"{kind}.name=my_{kind}" for kind in KINDS if kind != "dialect"]
    metrics = sandbox.train(
        f"model.path={model}", "bridge.freeze_embeddings=true", "run.steps=3", "optim.lr=1e-2", *chosen
    )
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in metrics)
