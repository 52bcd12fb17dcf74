import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from relax_agents.sandbox import require_sandbox

from relax_core import UserError
from relax_core.cli import main
from relax_core.data.rows import read_rows
from relax_core.testing.tiny_media import write_tiny_media_model

ROOT = Path(__file__).parents[3]
# A kitchen with one task, for ALFWorld's own domain and grammar.
KITCHEN = """(define (problem plan) (:domain alfred)
  (:objects agent1 - agent Apple_bar_1 - object CounterTop_bar_1 Fridge_bar_1 - receptacle
    loc_bar_0 loc_bar_1 loc_bar_2 - location AppleType - otype CounterTopType FridgeType - rtype)
  (:init (atLocation agent1 loc_bar_0) (pickupable Apple_bar_1) (objectType Apple_bar_1 AppleType)
    (receptacleType CounterTop_bar_1 CounterTopType) (receptacleType Fridge_bar_1 FridgeType)
    (canContain CounterTopType AppleType) (canContain FridgeType AppleType)
    (receptacleAtLocation CounterTop_bar_1 loc_bar_1) (receptacleAtLocation Fridge_bar_1 loc_bar_2)
    (inReceptacle Apple_bar_1 CounterTop_bar_1) (objectAtLocation Apple_bar_1 loc_bar_1))
  (:goal (and (inReceptacle Apple_bar_1 Fridge_bar_1))))"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Runs an example's script, and gives its rows' file and its `agent` section."""
    monkeypatch.chdir(ROOT)

    def prepare(name, *arguments):
        printed = subprocess.check_output([sys.executable, f"examples/agents/{name}.py", *arguments])
        if printed:
            (tmp_path / "rows.jsonl").write_bytes(b"".join(printed.splitlines(keepends=True)[:4]))
        section = yaml.safe_load(Path(f"examples/agents/{name}.yaml").read_text())["agent"] | {"max_context": 1024}
        return f"{tmp_path}/rows.jsonl", f"agent={json.dumps(section)}"

    return prepare


def test_the_calculator_answers(example, stage, tiny):
    path, agent = example("calculator")
    script = ["", "", call("calculate", expression="12 * 3"), "36"]
    (episode,) = stage(script, agent, "reward.name=math", rows=read_rows(path, None, None)[:1]).play()
    assert [message["content"] for message in episode.messages[-2:]] == ["36", "36"]
    settings = f"model.path={tiny()}", f"data.path={path}", "eval.holdout=1"
    assert main(["check", "examples/agents/calculator.yaml", *settings]) == 0


@pytest.mark.parametrize(("command", "reward"), [("sed -i s/-/+/ f.py", 1), ("ls", 0), ("echo 'exit()' > f.py", 0)])
def test_only_a_mended_function_passes_the_code_task(example, stage, command, reward):
    try:
        require_sandbox()
    except UserError as error:
        pytest.skip(str(error))
    path, agent = example("code_task")
    (episode,) = stage([call("bash", command=command), "Done."], agent, rows=read_rows(path, None, None)[:1]).play()
    assert episode.reward == reward


@pytest.mark.long
def test_zooming_adds_an_image_and_trains(example, stage, tmp_path, assert_faithful, train):
    path, agent = example("zoom", str(tmp_path))
    row, model = read_rows(path, None, None)[0], write_tiny_media_model(tmp_path / "model")
    played = stage([call("zoom", row=1, column=2), f"It is {row.label}."], agent, rows=[row], model=model)
    (episode,) = played.play()
    assert (episode.reward, len(episode.samples), len(episode.samples[0].media)) == (1, 1, 2)
    assert_faithful(episode, played.engine.log)
    assert train(agent, f"model.path={model}", "run.steps=1").metrics[0]["logprob_gap"] < 1e-4


@pytest.mark.long
def test_an_alfworld_game_is_won_and_distilled(example, stage, tmp_path, assert_faithful, train, tiny):
    logic = Path(pytest.importorskip("alfworld").__path__[0]) / "data"
    game = {"pddl_domain": (logic / "alfred.pddl").read_text(), "grammar": (logic / "alfred.twl2").read_text()}
    (folder := tmp_path / "games/task/trial").mkdir(parents=True)
    (folder / "game.tw-pddl").write_text(json.dumps(game | {"pddl_problem": KITCHEN, "solvable": True}))
    path, agent = example("household", str(tmp_path / "games"))
    script = ["go to countertop 1", "take apple 1 from countertop 1", "go to fridge 1", "move apple 1 to fridge 1"]
    played = stage(script, agent, "agent.max_context=2048", rows=read_rows(path, None, None))
    (episode,) = played.play()
    assert (episode.reward, episode.stop, episode.metrics["episode/turns"]) == (1, "stop", 4)
    assert_faithful(episode, played.engine.log)
    metrics = train(agent, "agent.max_turns=2", f"teachers.large.model={tiny(seed=1)}", "run.steps=1").metrics[0]
    assert metrics["teacher_kl"] > 0 and metrics["grad_norm"] > 0 and metrics["stop/turns"] == 1
