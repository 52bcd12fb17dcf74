import shutil
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
from relax_agents.advantages import Custom
from relax_agents.session import Ask
from transformers import AutoModelForCausalLM

from relax_core import RunError
from relax_core.cli import main
from relax_core.interfaces.loss import AGGREGATIONS
from relax_core.modeling.heads import LogProbHead
from relax_core.ranks import Ranks
from relax_core.registry import Registry
from relax_core.rewards.advantages import assign_advantages
from relax_core.testing.tiny import VOCAB_SIZE
from relax_core.trajectory import Trajectory, Verdict

# Its replies come late by chance, and its episodes differ in length.
WORLD = """
    import random, time

    class World:
        def reset(self):
            self.turns = 0

        def step(self, reply):
            time.sleep(random.SystemRandom().random() / 200)
            self.turns += 1
            total = sum(map(ord, reply["content"]))
            return "On.", total % 5, self.turns == 3 or total % 4 == 0
"""


@pytest.fixture
def world(source):
    return f"agent.environments.python.path={source(WORLD)}:World"


@pytest.fixture
def branching(driven):
    """Two episodes. The first has three branches of one start, and the second has one."""

    async def agent(session):
        history = [{"role": "user", "content": "a"}]
        history.append((await session.ask(Ask(history))).message)
        for text in "b" if session.order.member else "bcd":
            await session.ask(Ask([*history, {"role": "user", "content": text}]))

    episodes, stage = driven(agent, ["one", "second"], members=2)
    trajectories = [Trajectory.of_episode(0, member, episode) for member, episode in enumerate(episodes)]
    for trajectory, episode, reward in zip(trajectories, episodes, (1.0, 0.0), strict=True):
        trajectory.verdict = Verdict(reward, notes=episode.notes)
    return trajectories, stage


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_a_branched_episode_weighs_as_one_and_its_tree_gives_the_plain_gradient(branching, aggregation):
    from relax_core.builtin.rl.objectives import PolicyUpdate

    trajectories, stage = branching
    job = stage.job
    assign_advantages(trajectories, Registry().load("estimator", "dr_grpo")(), {}, job.ranks)
    loss = job.build("loss", "ppo", {"aggregation": aggregation, "importance": {"level": "none"}}, key="loss")
    job.config.optim.max_grad_norm = 1e9
    metrics = PolicyUpdate(loss).backpropagate(
        job.backend.start(job, LogProbHead(VOCAB_SIZE)), [trajectories], job.ranks
    )

    # One plain pass for each turn, from the engine's log.
    network, totals = AutoModelForCausalLM.from_pretrained(job.model_path), [0.0, 0.0]
    for request, done in stage.engine.log:
        ids = torch.tensor([*request.prompt, *done.ids])
        logp = network(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[-len(done.ids) :]
        sampled = (t.completion.logprobs for t in trajectories)
        totals[[done.logprobs[0] in each for each in sampled].index(True)] += logp.sum()
    weights = {
        "token-mean": (1 / 36, 1 / 36),
        "seq-mean-token-mean": (1 / 50, 1 / 22),
        "seq-mean-token-sum": (0.5, 0.5),
    }
    (0.5 * weights[aggregation][0] * totals[0] - 0.5 * weights[aggregation][1] * totals[1]).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in network.parameters()]).norm()
    assert metrics["grad_norm"] == pytest.approx(float(expected), rel=1e-4)


def advantages(trajectories, source, answer):
    estimator = Custom(f"{source(f'def f(episodes): return {answer}')}:f")
    assign_advantages(trajectories, estimator, {}, Ranks.from_environment(timedelta(seconds=1)))
    return [np.concatenate([sample.signals["advantage"] for sample in t.samples]).tolist() for t in trajectories]


def test_a_custom_advantage_is_for_a_conversation_or_for_each_turn(branching, source):
    trajectories, _ = branching
    answer = "[{'0': 3, '1': [6, -1], '2': episodes[0]['2']['reward'] - 1}, {None: [episodes[1][None]['turns'], 5]}]"
    assert advantages(trajectories, source, answer) == [[3] * 4 + [3] * 7 + [-1] * 7 + [0] * 7, [2] * 4 + [5] * 7]
    for wrong in ("True", "float('nan')", "[1]", "[1, False]", "'12'", "None"):
        with pytest.raises(RunError, match="a finite number for None, or one for each of its 2 turns"):
            advantages(trajectories, source, f"[dict.fromkeys('012', 1), {{None: {wrong}}}]")
    for wrong, message in [("[{}]", "a list of 2"), ("[{}, {}]", "the keys"), ("1 / 0", "ZeroDivisionError")]:
        with pytest.raises(RunError, match=message):
            advantages(trajectories, source, wrong)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_group_with_no_advantage_leaves_the_loss_and_its_divisor(train, world, source, overlap):
    path = source("answers = [None, [{None: 1}] * 3, None, None]\ndef f(group): return answers.pop(0)")
    custom = "estimator.name=custom", f"estimator.function={path}:f", "loss.importance.level=none"
    half, none = train(world, *custom, f"rollout.overlap={overlap}").metrics
    assert (half["loss"], none["grad_norm"]) == (pytest.approx(-1), 0)


def test_a_custom_advantage_without_an_agent_is_refused_at_once(run_settings, source, capsys):
    settings = [setting for setting in run_settings if not setting.startswith("agent")]
    assert main(["check", *settings, "estimator.name=custom", f"estimator.function={source('f = len')}:f"])
    assert "Set agent.environments" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_repeats_and_resumes_exactly_whatever_the_timing(train, world, tmp_path):
    settings = world, "rollout.staleness=1", "rollout.overlap=true", "agent.concurrency=4", "eval.holdout=2"
    settings += "run.steps=3", "checkpoint.every=1", "checkpoint.keep=9"
    first, second = train(*settings), train(*settings)
    assert first.metrics[0]["logprob_gap"] < 1e-4 and first.metrics[0]["grad_norm"] > 0
    assert first.metrics[0]["episode/turns"] > 1 and first.metrics[2]["staleness/max"] == 1
    assert main(["compare", str(first.folder), str(second.folder)]) == 0

    shutil.rmtree(second.folder / "model")
    for later in sorted((second.folder / "checkpoints").glob("step*"))[1:]:
        shutil.rmtree(later)
    train(*settings, folder=second.folder)
    assert main(["compare", str(first.folder), str(second.folder)]) == 0


def test_episodes_are_sampled_with_the_adapter_that_their_turns_rewards_train(train, world, source):
    path = source("def each_turn(group): return [{None: episode[None]['rewards']} for episode in group]")
    custom = "estimator.name=custom", f"estimator.function={path}:each_turn"
    others = "model.lora.rank=2", "optim.lr=0.1", "loss.kl_coef=0.01", "reward.name=overlong"
    last = train(world, *custom, *others).metrics[-1]
    assert last["episode/turns"] > 1 and last["reward/overlong"] >= -1  # It measures one reply against its limit.
    assert last["logprob_gap"] < 1e-4 and last["kl"] > 0.01


@pytest.mark.slow
def test_episodes_train_with_a_critic_a_teacher_routed_experts_and_a_further_reward(train, world, tiny, source):
    reward = source("def turns(metadata): return len(metadata['episode']['turn_tokens'])")
    model = tiny("qwen3_moe")
    others = f"model.path={model}", f"teachers.own.model={model}", "estimator.name=gae", f"reward.name={reward}:turns"
    metrics = train(world, *others, "run.steps=1").metrics[0]
    assert metrics["logprob_gap"] < 1e-4 and abs(metrics["teacher_kl"]) < 1e-4 and metrics["critic/grad_norm"] > 0
    assert metrics["reward/turns"] == metrics["episode/turns"]
    assert metrics["reward/mean"] == pytest.approx(metrics["reward/turns"] + metrics["reward/environment"])


def test_a_failed_episode_is_left_out_and_most_failing_stops_the_run(train, run_settings, source, capsys):
    def failing(condition):
        path = source(WORLD.replace("self.turns += 1", f"self.turns += 1; assert not {condition}, 'broke'"))
        return f"agent.environments.python.path={path}:World"

    run = train(
        failing("(self.turns == 1 and ord(reply['content'][0]) % 4 == 0)"), "rollout.group_size=8", "run.steps=1"
    )
    errors = [reply["error"] for reply in run.replies(1) if reply["reward"] is None]
    assert errors == ["AssertionError: broke"] * run.metrics[0]["reward/failed"] != []
    assert run.metrics[0]["stop/error"] == len(errors) / 16
    assert main(["train", *run_settings, failing("True")]) == 1
    assert "6 of 6 replies. AssertionError: broke" in capsys.readouterr().err


@pytest.mark.long
def test_two_ranks_train_as_one(train, run_settings, world, tmp_path):
    command = [sys.executable, "-m", "relax_core", "train", *run_settings, world, "run.ranks=2"]
    subprocess.run(command, check=True, timeout=300)
    one = train(world)
    for ours, theirs in zip(one.metrics, one.lines(tmp_path / "run/metrics.jsonl"), strict=True):
        for name in ("reward/mean", "episode/turns", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


@pytest.mark.long
def test_an_agent_of_the_openai_agents_sdk_trains_unchanged(train, stage, assert_faithful, request, source):
    pytest.importorskip("agents")
    example = request.config.rootpath / "examples/agents/sdk_agent.py"
    settings = [f"agent.environments.command.run=[{sys.executable},{example}]"]
    settings += ["agent.environments.command.env.OPENAI_AGENTS_DISABLE_TRACING='1'"]
    played = stage(['<tool_call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</tool_call>', "42"], *settings)
    (episode,) = played.play()
    assert [message["content"] for message in episode.messages[-3:]] == ["", "42", "42"]
    assert len(episode.samples) == 1
    assert_faithful(episode, played.engine.log)

    reward = source("def odd(response_ids): return sum(token % 2 for token in response_ids)")
    small = "run.steps=1", "rollout.prompts_per_step=1", "agent.max_context=2048", "agent.max_turns=1"
    metrics = train(*settings, *small, f"reward.name={reward}:odd").metrics[0]
    assert metrics["reward/failed"] == 0 and metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-4
