import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from relax_agents.environments.command import GUARD

from relax_core import RunError, UserError
from relax_core.config_parser import dump_config
from relax_core.data.rows import Row

TOOLS = '''
    async def divide(a: int, b: int) -> float:
        """Divides.

        Args:
            a: Above.
            b: Below.
        """
        return a / b

    def bare(a):
        pass
'''
WORLD = """
    import sys, time

    class World:
        def reset(self, metadata, seed):
            self.mode, self.turns = metadata.get("mode"), 0
            return f"World {seed}"

        async def step(self, reply):
            self.turns += 1
            if self.mode == "hang":
                time.sleep(5)
            if self.mode == "exit":
                sys.exit()
            score = float("nan") if self.mode == "nan" else 0.5
            return "Again.", {"score": score, "turns": self.turns}, self.turns == 2
"""
# Speaks to the gateway with the standard library alone, which starts fast.
PRELUDE = """
    import json, os, subprocess, sys, time, http.client
    given = json.load(open(os.environ["RELAX_INPUT_JSON"]))
    mode = given["metadata"].get("mode")

    def ask(messages):
        connection = http.client.HTTPConnection(os.environ["RELAX_BASE_URL"].removeprefix("http://"))
        headers = {"Authorization": "Bearer " + os.environ["RELAX_SESSION_ID"]}
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), headers)
        return [*messages, json.load(connection.getresponse())["choices"][0]["message"]]

    def write(*records):
        open(os.environ["RELAX_OUTPUT_JSON"], "w").write("\\n".join(map(json.dumps, records)))

    MORE = {"role": "user", "content": "More."}
"""


def rows(*modes):
    return [Row("Go.", metadata={"mode": mode}, place=f"row {mode}") for mode in modes]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def is_gone(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def command(source):
    return lambda text: f"agent.environments.command.run=[{sys.executable},-S,{source(PRELUDE + text)}]"


def test_tools_answer_and_the_model_hears_of_its_mistakes(stage, source, assert_faithful):
    script = [call("divide", a=1, b=2), call("divide", a=1, b=0) + call("other"), "<tool_call>{</tool_call>", "Half."]
    played = stage(script, f"agent.environments.tools.functions=['{source(TOOLS)}:divide']", "reward.name=math")
    (episode,) = played.play()
    assert [message["content"][:24] for message in episode.messages] == [
        *("Go.", "", "0.5", "", "Error: ZeroDivisionError", "Error: there is no tool "),
        *("<tool_call>{</tool_call>", "Error: the tool call cou", "Half."),
    ]
    assert (len(episode.samples), episode.metrics["episode/malformed_calls"], episode.text) == (1, 1, "Half.")
    assert_faithful(episode, played.engine.log)


def test_tools_that_fill_the_context_name_the_setting(stage, source):
    settings = f"agent.environments.tools.functions=['{source(TOOLS)}:divide']", "reward.name=math"
    assert "agent.max_context=60" in stage([], *settings, "agent.max_context=60").play()[0].error


def test_a_class_that_hangs_or_fails_takes_no_other_episode_along(stage, source):
    settings = f"agent.environments.python.path={source(WORLD)}:World", "agent.timeout=1"
    good, again, hung, _, left, _, nan, _ = stage(["a", "b"], *settings, rows=rows("", "hang", "exit", "nan")).play(2)
    assert (good.reward, good.details, good.stop) == (1, {"turns": 2}, "stop")
    assert good.notes["conversations"][0]["metadata"] == {"rewards": [0.5, 0.5]}
    assert good.messages[1] == again.messages[1] != hung.messages[1]
    assert [(each.stop, each.samples) for each in (hung, left, nan)] == [("time", []), ("error", []), ("error", [])]
    assert "agent.timeout=1" in hung.error and "SystemExit" in left.error and "finite" in nan.error


def test_an_engine_that_dies_stops_the_run(stage, source):
    def script(_):
        raise RunError("The engine died.")

    with pytest.raises(RunError, match="engine died"):
        stage(script, f"agent.environments.python.path={source(WORLD)}:World").play(2)


def test_each_row_chooses_its_environment(stage, source):
    path = source(WORLD)
    settings = [f"agent.environments.{name}={{name: python, path: '{path}:World'}}" for name in "ab"]
    settings[1] = f"agent.environments.b={{name: tools, functions: ['{source(TOOLS)}:divide']}}"
    chosen = [Row("Go.", source="a"), Row("Go.", metadata={"environment": "b"}, source="a")]
    assert [episode.reward for episode in stage(["x", "y"], *settings, rows=chosen).play()] == [1, None]
    with pytest.raises(UserError, match=r"row 3: .* not 'c'\. Choose from: a, b"):
        stage([], *settings, rows=[Row("Go.", source="c", place="row 3")])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("agent.max_turns=3", "agent.environments is required"),
        ("agent.environments.tool={}", "Did you mean tools"),
        ("agent.environments.tools.functions=['{tools}:bare']", "agent.environments.tools: a tool needs type hints"),
        ("agent.environments.tools.functions=['{tools}:divide']", "reward.name is required"),
        ("agent.environments.python.path={tools}:bare", "methods reset and step"),
        ("agent.environments.command.run=[no-such-program]", "there is no program"),
        ("agent={environments: {command: {run: [sh]}}, max_context: 99999}", "more than the model's context"),
        ("agent={environments: {command: {run: [sh]}}, images: true}", "reads only text"),
        ("agent={environments: {command: {run: [sh]}}, tool_parser: herms}", "Did you mean hermes"),
    ],
)
def test_a_mistake_in_the_config_is_named(stage, source, setting, message):
    with pytest.raises(UserError, match=message):
        stage([], setting.replace("{tools}", str(source(TOOLS))))


def test_a_command_gets_its_input_and_gives_its_reward(stage, command, assert_faithful, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "MASTER_PORT", "SEARCH_KEY", "MAX_TOKENS"):
        monkeypatch.setenv(name, "swordfish")
    agent = """
    ask([*ask(given["messages"]), MORE])
    write({"reward": {"score": 2, "speed": 3}, "metadata": dict(os.environ)})
    """
    passed_on = "agent.environments.command.env.SEARCH_KEY=${oc.env:SEARCH_KEY}"
    played = stage(["a", "b"], command(agent), "data.system_prompt=Be.", passed_on)
    (episode,) = played.play()
    seen = episode.notes["conversations"][0]["metadata"]
    assert (episode.reward, episode.details, episode.messages[0]["content"]) == (2, {"speed": 3}, "Be.")
    assert (seen["RELAX_GROUP_ID"], seen["RELAX_ROLLOUT_MODE"]) == ("0", "train")
    assert seen["OPENAI_API_KEY"] == seen["RELAX_SESSION_ID"]
    assert {name for name in seen if seen[name] == "swordfish"} == {"SEARCH_KEY", "MAX_TOKENS"}
    assert "swordfish" not in dump_config(played.job.config)
    assert not os.path.exists(seen["RELAX_SESSION_IO_DIR"])
    assert_faithful(episode, played.engine.log)


def test_a_command_names_the_conversations_to_train(stage, command):
    agent = """
    start = ask(given["messages"])
    ends = [ask([*start, MORE | {"content": text}]) for text in "abc"]
    if mode == "invented":
        ends[0][-1]["content"] = "never said"
    first = {"name": "x", "messages": ends[0], "reward": {"score": 1, "speed": 3}}
    write(first, {"name": mode or "y", "messages": ends[2], "reward": 0})
    """
    good, invented, twice = stage(["a", "b"], command(agent), rows=rows("", "invented", "x")).play()
    assert [(each["name"], each["turns"]) for each in good.notes["conversations"]] == [("x", [0, 1]), ("y", [0, 2])]
    assert (good.reward, good.details, len(good.completion.ids)) == (0.5, {"speed": 3}, 6)
    assert "not those of a conversation" in invented.error and "name of its own" in twice.error


@pytest.mark.slow
def test_a_command_that_crashes_or_hangs_fails_alone_and_its_children_end(stage, command, tmp_path):
    agent = f"""
    open("{tmp_path}/" + mode, "w").write(str(subprocess.Popen(["sleep", "60"]).pid))
    history = ask(given["messages"])
    if mode == "crash":
        sys.exit("out of luck")
    if mode == "hang":
        time.sleep(60)
    while mode == "endless":
        history = ask([*history, MORE])
    ask([*history, MORE])
    write({{"reward": 1}})
    """
    modes = "fine", "crash", "hang", "endless"
    limits = "agent.timeout=3", "agent.max_turns=2", "agent.limit_reward=-1"
    episodes = stage(["a", "b"], command(agent), *limits, rows=rows(*modes)).play()
    assert [(each.stop, each.reward) for each in episodes] == [
        ("stop", 1),
        ("error", None),
        ("time", None),
        ("turns", -1),
    ]
    assert "status 1. out of luck" in episodes[1].error
    assert all(is_gone(int((tmp_path / mode).read_text())) for mode in modes)


def test_a_command_that_dies_of_a_reply_that_was_cut_off_still_trains(stage, command):
    agent = """
    ask(given["messages"])
    sys.exit(1)
    """
    (episode,) = stage(["abc"], command(agent), "rollout.max_tokens=2").play()
    assert (episode.stop, episode.error, episode.text) == ("length", None, "ab")


def test_closing_the_player_ends_a_running_command(tiny, command, tmp_path):
    from relax_agents.testing import staged

    agent = f"""
    open("{tmp_path}/pid", "w").write(str(os.getpid()))
    ask(given["messages"])
    time.sleep(60)
    """
    with staged(tiny(), [command(agent), "agent.concurrency=1"], lambda _: "a", rows("")) as played:
        futures = played.start(2)
        while not (played.engine.log or futures[0].done()):
            time.sleep(0.01)
    assert all(isinstance(future.exception(0), RunError) for future in futures)
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_a_command_ends_when_its_owner_is_killed():
    arguments = ["sh", "-c", GUARD, "sh", "sh", "-c", "sleep 60 & echo $!; wait"]
    code = f"import subprocess as s; s.Popen({arguments}, stdin=s.PIPE, start_new_session=True).wait()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE) as owner:
        pid = int(owner.stdout.readline())
        owner.send_signal(signal.SIGKILL)
    assert is_gone(pid)
