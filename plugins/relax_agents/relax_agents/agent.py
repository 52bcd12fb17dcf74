"""The `agent` section: the environments, which row each takes, and the limits of an episode."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from relax_agents.environments import Environment, Setup
from relax_agents.framing import Framing
from relax_agents.gateway.addresses import GatewaySettings
from relax_agents.player import Episodes
from relax_agents.session import Rules
from relax_core import UserError, option
from relax_core.data.rows import Row
from relax_core.errors import suggest
from relax_core.interfaces.agent import Agent, Player
from relax_core.interfaces.engine import Engine
from relax_core.job import Job

DEFAULT_CONTEXT = 16384


@dataclass
class Conversations(Agent):
    environments: dict[str, Any] = option({}, "Each under its name. `relax hooks` lists the kinds.")
    max_turns: int = option(32, "Replies in an episode, over all its branches.", at_least=1)
    max_context: int | None = option(
        None, f"Tokens in a conversation. Default: the model's, up to {DEFAULT_CONTEXT}.", at_least=2
    )
    timeout: float = option(300.0, "Seconds that an episode may take, not counting its waits for the model.", above=0)
    limit_reward: float | None = option(None, "For an episode that a limit on turns or tokens ends with no reward.")
    concurrency: int = option(64, "Episodes that each rank plays at once.", at_least=1)
    images: bool = option(False, "Environments send images, though no row has any.")
    tool_parser: str | None = option(None, "Reads the model's tool calls. Default: the one that fits its template.")
    gateway: GatewaySettings = field(default_factory=GatewaySettings)

    def prepare(self, job: Job, rows: Sequence[Row]) -> int:
        if not self.environments:
            raise UserError("agent.environments is required, as in agent.environments.tools.functions=[tools.py:add].")
        self.gateway.check()
        if self.images and not job.model.media:
            raise UserError("agent.images is set, but the model reads only text.")
        job.uses_media |= self.images
        most = job.model.context_length
        context = self.max_context or min(most or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if most and context > most:
            raise UserError(f"agent.max_context is more than the model's context of {most} tokens.")
        self._rules = Rules(job, Framing(job, self.tool_parser), self.max_turns, context, self.timeout)

        self.built = {name: self._build(job, name, section) for name, section in self.environments.items()}
        for row in rows:
            try:
                self.environment_of(row).check(row)
            except UserError as error:
                raise UserError(f"{row.place}: {error}") from error
        if not any(each.gives_reward for each in self.built.values()) and not _is_scored(job):
            raise UserError("reward.name is required, since these environments give no reward.")
        return context

    def start(self, job: Job, engine: Engine) -> Player:
        return Episodes(self, self._rules, engine)

    def environment_of(self, row: Row) -> Environment:
        name = row.metadata.get("environment")
        if not name and len(self.built) == 1:
            return next(iter(self.built.values()))
        if (name := str(name or row.source)) not in self.built:
            raise UserError(
                f"its `environment` or data_source must name one of agent.environments, not {name!r:.80}. "
                + suggest(name, self.built)
            )
        return self.built[name]

    def _build(self, job: Job, name: str, section: Any) -> Environment:
        key = f"agent.environments.{name}"
        if not isinstance(section, Mapping | None):
            raise UserError(f"{key} is a section. Set {key}.name.")
        options = dict(section or {})
        kind = str(options.pop("name", name))
        environment: Environment = job.build("environment", kind, options, key=key)
        job.config.agent["environments"][name] = {"name": kind, **dataclasses.asdict(environment)}
        try:
            environment.prepare(Setup(job, self._rules.framing, self.gateway))
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
        return environment


def _is_scored(job: Job) -> bool:
    return bool(job.config.teachers or job.config.reward.get("name") or job.config.reward.get("parts"))
