"""Has an agent play each member of a group, and scores its episodes like replies."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from relax_core.builtin.rl.groups import TRAINING_STREAM, Group, GroupSampler, Key, Sampling, Started
from relax_core.builtin.rl.teachers import Teachers
from relax_core.data.prompts import Prompt
from relax_core.data.rows import Row
from relax_core.interfaces.agent import ENVIRONMENT_PART, Agent, Episode, Order
from relax_core.interfaces.engine import Engine
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.rewards.scoring import Scoring
from relax_core.trajectory import Trajectory, Verdict, share_history


class EpisodeSampler(GroupSampler):
    def __init__(self, job: Job, engine: Engine, scoring: Scoring, teachers: Teachers, agent: Agent) -> None:
        super().__init__(job, engine, scoring, teachers)
        try:
            self._player = agent.start(job, engine)
        except BaseException:
            super().close()
            raise

    def close(self) -> None:
        self._player.close()
        super().close()

    def _start(self, prompts: dict[int, Prompt], keys: Sequence[Key], sampling: Sampling, step: int) -> Started:
        settings = sampling.temperature, sampling.top_p, sampling.stream == TRAINING_STREAM
        orders = [Order(prompts[key[0]].row, key[0], key[1], self._seed(key, sampling), *settings) for key in keys]
        return self._player.play(orders), lambda visit, members: self._judge(visit, prompts[visit], members, step)

    def _judge(self, visit: int, prompt: Prompt, members: list[Future[Episode]], step: int) -> Callable[[], Group]:
        episodes = [future.result() for future in members]
        trajectories = [Trajectory.of_episode(visit, member, episode) for member, episode in enumerate(episodes)]
        played = [member for member, episode in enumerate(episodes) if not episode.error]
        replies = [self._final_reply(prompt.row, episodes[member], step) for member in played]
        verdicts = self._scoring.submit(replies) if replies else list
        teach = self._teachers.submit(prompt.row, [trajectories[member] for member in played])

        def group() -> Group:
            for member, verdict in zip(played, verdicts(), strict=True):
                trajectories[member].verdict = self._with_own_reward(verdict, episodes[member])
            teach()
            share_history(trajectories)
            extras = [{"stop": each.stop, "messages": each.messages, "metrics": each.metrics} for each in episodes]
            return Group(visit, prompt, trajectories, [episode.text for episode in episodes], extras)

        return group

    def _final_reply(self, row: Row, episode: Episode, step: int) -> Reply:
        about = episode.notes | {"stop": episode.stop, "messages": episode.messages}
        ids, truncated = episode.text_ids, episode.completion.stop == "length"
        row = replace(row, metadata=row.metadata | {"episode": about})
        return Reply(row, episode.text, ids, truncated, self._job.config.rollout.max_tokens, step)

    def _with_own_reward(self, verdict: Verdict, episode: Episode) -> Verdict:
        verdict = replace(verdict, notes=episode.notes)
        if verdict.reward is None:
            return verdict
        if episode.reward is not None:
            verdict.reward += episode.reward
            verdict.parts[ENVIRONMENT_PART] = episode.reward
            verdict.details |= {f"{ENVIRONMENT_PART}/{name}": value for name, value in episode.details.items()}
        elif self._scoring.only_penalties(verdict) and not self._job.config.teachers:
            return Verdict(error=f"The environment gave no reward (stop: {episode.stop}), and reward.name gave none.")
        return verdict
