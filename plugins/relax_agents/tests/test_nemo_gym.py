"""The long test starts NeMo Gym's own servers. RELAX_NEMO_GYM names the Python of an environment that has it."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web

from relax_core import RunError, UserError
from relax_core.cli import main
from relax_core.data.rows import Row, read_rows
from relax_core.serving.background import Background

RECIPES = Path(__file__).parents[1] / "recipes"
ROW = {
    "responses_create_params": {"input": [{"role": "user", "content": "Go."}], "metadata": {"problem_statement": "a"}}
}
RESOLVE = """
import sys, nemo_gym
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf

start = OmegaConf.create({"config_paths": sys.argv[1:]})
options = GlobalConfigDictParserConfig(initial_global_config_dict=start, skip_load_from_cli=True)
OmegaConf.save(GlobalConfigDictParser().parse(options), "gym.yaml")
print(nemo_gym.__path__[0])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def settings(url, port):
    return f"agent.environments.nemo_gym.urls=['{url}']", f"agent.gateway.port={port}"


@pytest.fixture
def server():
    """Answers /run as the row says, after one call of the model under the rollout's path."""
    port, own, background = free_port(), free_port(), Background("gym")

    async def run(request):
        body = await request.json()
        url = f"http://127.0.0.1:{port}/ng-rollout/{body['_ng_rollout_id']}/v1/responses"
        async with aiohttp.request("POST", url, json=body["responses_create_params"]) as response:
            answer = {"response": await response.json()} | body["answer"]
        return web.json_response(answer, status=body.get("status", 200), headers={"Location": "/run"})

    application = web.Application()
    application.router.add_post("/run", run)
    background.wait((runner := web.AppRunner(application)).setup())
    background.wait(web.TCPSite(runner, "127.0.0.1", own).start())
    yield settings(f"http://127.0.0.1:{own}", port)
    background.wait(runner.cleanup())
    background.close()


def test_only_a_run_that_ends_with_a_reward_trains(stage, server):
    cases = [
        {"answer": {"reward": 1, "truncated": True, "metrics": {"a": 2}}},
        {"answer": {"reward": 0, "mask_sample": True}},
    ]
    cases += [{"answer": {}}, {"answer": {"reward": 1}, "status": 500}, {"answer": {"reward": 1}, "status": 307}]
    good, *others = stage(["x"], *server, rows=[Row("Go.", columns=ROW | case) for case in cases]).play()
    assert (good.reward, good.stop, good.details, good.text) == (1, "length", {"a": 2}, "x")
    assert [(episode.stop, episode.metrics["episode/turns"]) for episode in others] == [("error", 1)] * 4


def test_mistakes_in_reaching_gym_are_named(stage):
    rows, url = [Row("Go.", columns=ROW)], f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match=r"127\.0\.0\.2 is not in agent\.gateway\.allow"):
        stage([], *settings("http://127.0.0.2:1", 1), "agent.gateway.allow=[127.0.0.1]", rows=rows)
    with pytest.raises(UserError, match=r"agent\.gateway\.port is required"):
        stage([], *settings(url, 0), rows=rows)
    with pytest.raises(UserError, match="row 1: a row for NeMo Gym"):
        stage([], *settings(url, 1))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        stage([], *settings(url, taken.getsockname()[1]), rows=rows)
    with pytest.raises(RunError, match="does not answer"):
        stage([], *settings(url, free_port()), rows=rows).play()


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_passes_its_check(recipe, tiny, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    keys = ["data.mix.calendar.path", "data.mix.workplace.path"] if recipe.stem == "mix" else ["data.path"]
    given = [f"{key}={rows}" for key in keys]
    assert main(["check", str(recipe), f"model.path={tiny()}", "agent.max_context=8192", *given]) == 0


@pytest.fixture
def gym(tmp_path):
    """The recipes' servers, as Gym configures them. Its own launcher would install packages."""
    python = os.environ.get("RELAX_NEMO_GYM") or pytest.skip("RELAX_NEMO_GYM is not set")
    files = RECIPES / "gym/policy.yaml", RECIPES / "gym/servers.yaml"
    variables = os.environ | {"PYTHONPATH": "", "PWD": str(tmp_path)}
    said = subprocess.check_output([python, "-c", RESOLVE, *files], cwd=tmp_path, env=variables, text=True)
    root, text = Path(said.splitlines()[-1]).parent, (tmp_path / "gym.yaml").read_text()
    config, ports = yaml.safe_load(text), []
    with ExitStack() as stack:
        environments = ("math_with_judge", "calendar", "workplace_assistant", "reasoning_gym")
        for name in ["policy_model", *environments, *(f"{each}_simple_agent" for each in environments)]:
            ((kind, section),) = config[name].items()
            ((folder, options),) = section.items()
            assert options["host"] == "127.0.0.1"
            own = variables | {"NEMO_GYM_CONFIG_DICT": text, "NEMO_GYM_CONFIG_PATH": name}
            process = stack.enter_context(
                subprocess.Popen([python, root / kind / folder / "app.py"], cwd=tmp_path, env=own)
            )
            stack.callback(process.kill)
            ports.append((process, options["port"]))
        for process, port in ports:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            assert process.poll() is None
        yield root / "resources_servers"


@pytest.mark.long
def test_the_recipes_play_on_nemo_gyms_own_servers(gym, tiny, assert_faithful, tmp_path):
    from relax_agents.testing import staged

    from relax_core.testing.tiny import write_tiny_model

    model = write_tiny_model(tmp_path / "model", max_position_embeddings=65536)

    def play(recipe, path, script):
        agent = yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text())["agent"] | {"max_context": 65536}
        row = read_rows(str(path), "responses_create_params.input", None)[0]
        given = [f"agent={json.dumps(agent)}", "rollout.max_tokens=1024"]
        with staged(model, given, lambda prompt: script(row.columns, prompt), [row]) as stage:
            (episode,) = stage.play()
            assert_faithful(episode, stage.engine.log)
        return episode

    def work(row, prompt):
        calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in row["ground_truth"]]
        return (
            "Done."
            if "<|im_start|>tool" in prompt
            else "".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls)
        )

    problem = json.dumps({"question": "6 x 7?", "answer": "So. #### 42"})
    sums = tmp_path / "sums.jsonl"
    sums.write_text(subprocess.check_output([sys.executable, RECIPES / "gsm8k_rows.py"], input=problem, text=True))
    examples = {
        name: gym / name / "data/example.jsonl" for name in ("calendar", "workplace_assistant", "reasoning_gym")
    }

    assert [play("gsm8k", sums, lambda *_, n=n: f"\\boxed{{{n}}}").reward for n in (42, 41)] == [1, 0]
    assert (
        play("reasoning-gym", examples["reasoning_gym"], lambda row, _: f"<answer>{row['answer']}</answer>").reward == 1
    )
    assert play("calendar", examples["calendar"], lambda *_: "No.").reward == 0
    episode = play("workplace", examples["workplace_assistant"], work)
    assert (episode.reward, len(episode.samples), episode.metrics["episode/turns"]) == (1, 1, 2)
    assert play("workplace", examples["workplace_assistant"], lambda *_: "No.").reward == 0

    small = ["rollout.prompts_per_step=2", "rollout.group_size=2", "rollout.max_tokens=4", "run.steps=1"]
    mix = [
        f"data.mix.calendar.path={examples['calendar']}",
        f"data.mix.workplace.path={examples['workplace_assistant']}",
    ]
    given = [f"model.path={model}", "agent.max_context=65536", f"run.dir={tmp_path}/run", *small, *mix]
    assert main(["train", str(RECIPES / "mix.yaml"), *given]) == 0
    metrics = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert metrics["reward/failed"] == 0 and metrics["logprob_gap"] < 1e-3
