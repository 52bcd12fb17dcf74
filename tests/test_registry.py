import sys

import pytest

from relax_core import UserError
from relax_core.cli import main
from relax_core.registry import Registry

PLUGIN = """
from relax_core import Component, hookimpl

@hookimpl
def relax_advantage_estimators():
    return [Component("mine", "relax_core.builtin.estimators:Grpo", "An estimator")]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a plugin out as pip would."""
    site, modules = tmp_path / "site", []

    def install(package, source):
        module = package.replace("-", "_")
        record = site / f"{module}-1.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[relax]\nplugin = {module}\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_an_installed_plugin_is_found_and_chosen_by_name(install, run_settings):
    install("acme-one", PLUGIN)
    assert Registry().find("estimator", "mine").package == "acme-one"
    assert main(["check", *run_settings, "estimator.name=mine"]) == 0


def test_a_duplicate_name_names_both_packages(install, run_settings, capfd):
    install("acme-one", PLUGIN)
    install("acme-two", PLUGIN)
    for arguments in (["hooks"], ["check", *run_settings, "estimator.name=mine"]):
        assert main(arguments) == 2
        assert "'mine' is registered by both acme-one and acme-two" in capfd.readouterr().err


def test_a_broken_plugin_is_shown_and_stops_only_the_runs_that_need_it(install, run_settings, capfd):
    install("acme-broken", "import not_installed\n" + PLUGIN)
    assert main(["hooks"]) == 0
    printed = capfd.readouterr()
    assert "grpo" in printed.out and "broken: acme-broken: ModuleNotFoundError" in printed.err

    assert main(["check", *run_settings]) == 0
    assert "acme-broken is broken" in capfd.readouterr().out

    assert main(["check", *run_settings, "estimator.name=mine"]) == 2
    message = capfd.readouterr().err
    assert "acme-broken is broken" in message and "not_installed" in message


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("relax_advantage_estimators", "relax_advantage_estimator", "unknown hook 'relax_advantage_estimator'"),
        ("estimators()", "estimators(config)", "config"),
        ("@hookimpl", "", "lacks the @hookimpl decorator"),
        ("[Component(", "[slice(", "must return a list of Component"),
    ],
)
def test_a_wrongly_written_hook_breaks_its_own_plugin_alone(install, right, wrong, cause):
    install("acme-wrong", PLUGIN.replace(right, wrong))
    install("acme-right", PLUGIN)
    registry = Registry()
    assert cause in registry.broken["acme-wrong"]
    assert registry.find("estimator", "mine").package == "acme-right"


def test_a_component_is_imported_only_when_it_is_chosen(install):
    install("acme-lazy", PLUGIN.replace("relax_core.builtin.estimators", "not_installed"))
    registry = Registry()
    assert "acme-lazy" not in registry.broken
    with pytest.raises(UserError, match=r"'mine' of acme-lazy does not load.*not_installed"):
        registry.load("estimator", "mine")


def test_a_missing_component_of_ours_names_its_package():
    with pytest.raises(UserError, match="comes with the package relax-fsdp"):
        Registry([]).find("backend", "fsdp")
