import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from transformers.utils.logging import enable_progress_bar

from relax_core.cli import main
from relax_core.config_parser import load_config
from relax_core.hookspecs import HOOKS
from relax_core.loop import train


@pytest.fixture
def settings(run_settings, tiny, tmp_path, monkeypatch):
    """A run whose weights are unreadable, so any other outcome was reached before they load."""
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"\n')
    (tmp_path / "needy.py").write_text("import not_installed\n")
    return [*run_settings, f"model.path={model}"]


def assert_one_message(stderr, *causes):
    assert stderr.startswith("error: ") and stderr.count("\n") == 1, stderr
    assert all(cause in stderr for cause in causes), stderr


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("mistake", "causes"),
    [
        ("rollout.grop_size=2", ["rollout.grop_size", "group_size"]),
        ("reward.kwarg.x=1", ["reward.kwarg", "kwargs"]),
        ("estimator.name=grop", ["estimator.name", "'grop'", "grpo"]),
        ("model.path=./no/such/model", ["model.path", "no/such/model does not exist"]),
        ("model.path=rows.jsonl", ["model.path", "is a file"]),
        ("model.path=.", ["model.path", "config.json"]),
        ("data.path=absent.jsonl", ["absent.jsonl"]),
        ("data.prompt_key=question", ["row 1", "'question'", "prompt, label"]),
        ("data.label_key=answer", ["row 1", "'answer'", "data.label_key"]),
        ("data.path=broken.jsonl", ["broken.jsonl, row 2", "not valid JSON"]),
        ("reward.name=needy.py:score", ["reward.name", "needy.py", "not_installed"]),
        ("reward.name=odd.py:shar", ["reward.name", "share"]),
        ("filter={name: dynamic, part: shar}", ["filter.part", "'shar'", "share"]),
        ("model.lora.targets=q_proj", ["model.lora.targets", "[q_proj]"]),
        ("optim.lr", ["key=value", "optim.lr"]),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(command, mistake, causes, settings, tmp_path, capfd):
    capfd.readouterr()
    assert main([command, *settings, mistake]) == 2
    assert_one_message(capfd.readouterr().err, *causes)
    assert not (tmp_path / "run").exists()


def test_check_passes_without_the_weights_that_train_needs(settings, tmp_path, capfd):
    assert main(["check", *settings]) == 0
    assert "36 prompts" in capfd.readouterr().out
    assert not (tmp_path / "run").exists()
    assert main(["train", *settings]) == 2
    assert "weights" in capfd.readouterr().err.splitlines()[-1]


def test_an_address_that_is_not_on_s3_is_not_taken_for_a_folder(settings, tmp_path, capfd):
    assert main(["train", *settings, "run.dir=gs://team/run"]) == main(["export", "run", "gs://team/out"]) == 2
    assert capfd.readouterr().err.count("a local folder") == 2
    assert not (tmp_path / "gs:").exists()


@pytest.mark.parametrize("command", ["check", "eval"])
def test_a_first_setting_may_be_longer_than_a_file_name(command, run_settings):
    assert main([command, f"data.system_prompt={'Think. ' * 50}", *run_settings]) == 0


def test_check_counts_overlong_prompts(settings, tmp_path, capfd):
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write(2 * (json.dumps({"prompt": "long " * 40}) + "\n"))
    assert main(["check", *settings, "data.max_prompt_tokens=100"]) == 0
    printed = capfd.readouterr().out
    assert "2 prompts over 100 tokens" in printed and "row 37" in printed


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "/gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_model_and_an_absent_one_are_told_apart(run_settings, tmp_path):
    # HF_ENDPOINT is read at import, so this takes a new process; one serves both, as importing is the cost.
    script = (
        "import sys; from relax_core.cli import main\n"
        "print(*(main([*sys.argv[1:], f'model.path=acme/{name}']) for name in ('gated', 'absent')))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, "train", *run_settings]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        hub.shutdown()
    assert result.stdout.split() == ["2", "2"], result.stderr
    gated, absent = result.stderr.splitlines(keepends=True)
    assert_one_message(gated, "acme/gated is gated", "hf auth login")
    assert_one_message(absent, "acme/absent", "did not serve")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_hooks_imports_no_torch(flags):
    script = "import sys; from relax_core.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, "hooks", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "grpo" in result.stdout


def test_hooks_as_json_lists_every_hook(capfd):
    assert main(["hooks", "--json"]) == 0
    listing = json.loads(capfd.readouterr().out)
    assert list(listing) == list(HOOKS.values())
    assert all(list(row) == ["name", "package", "summary"] for rows in listing.values() for row in rows)
    assert ("hf", "relax-core") in [(row["name"], row["package"]) for row in listing["relax_model_bridges"]]


def test_a_run_draws_no_bars_in_a_log_and_saves_a_config_that_loads_again(run_settings, tmp_path, capfd):
    (tmp_path / "marked.py").write_text("def score(response, mark):\n    return float(mark == '${x}')\n")
    reward = [f"reward.name={tmp_path}/marked.py:score", r"reward.kwargs.mark=\${x}"]
    config = load_config(None, [*run_settings, *reward, "run.steps=1"])
    enable_progress_bar()
    capfd.readouterr()

    train(config)
    stderr = capfd.readouterr().err
    assert "Loading weights" not in stderr and "Writing model shards" not in stderr
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["reward/mean"] == 1
    assert config.estimator["name"] == "grpo"
    assert load_config(tmp_path / "run" / "config.yaml") == config


def test_options_lists_core_and_component_settings(capsys):
    assert main(["options"]) == main(["options", "loss"]) == main(["options", "reward"]) == 0
    listing = capsys.readouterr().out
    assert "model.path (required)" in listing and "model.lora.rank=0" in listing
    assert "loss.name=gspo" in listing and "loss.importance.high=2.0" in listing
    assert "reward.timeout=null" in listing and "reward.url (required)" in listing
    assert main(["options", "optimizer"]) == 2
    assert "Did you mean optim?" in capsys.readouterr().err
