"""A user's class with `reset` and `step`. Each episode gets an instance of its own."""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from relax_agents.environments import Environment, Outcome, Setup
from relax_agents.environments.threads import Asker, on_thread, resolved
from relax_agents.session import Ask, LimitReached, Session
from relax_agents.toolbox import content_of
from relax_agents.values import read_reward
from relax_core import UserError, option
from relax_core.data.conversation import Message
from relax_core.errors import suggest
from relax_core.importing import import_function

RESET_PARAMETERS = ("messages", "label", "metadata", "seed")


@dataclass
class PythonClass(Environment):
    path: str = option("???", "file.py:Class or package.module:Class.")
    kwargs: dict[str, Any] = option({}, "Passed to the class.")

    def prepare(self, setup: Setup) -> None:
        self._class = cast(Any, import_function(self.path))
        if not all(callable(getattr(self._class, name, None)) for name in ("reset", "step")):
            raise UserError(f"{self.path} must be a class with the methods reset and step.")
        try:
            inspect.signature(self._class).bind(**self.kwargs)
        except TypeError as error:
            raise UserError(f"kwargs do not fit {self.path}: {error}.") from error
        self._wanted = list(inspect.signature(self._class.reset).parameters)[1:]
        for name in self._wanted:
            if name not in RESET_PARAMETERS:
                raise UserError(
                    f"reset has a parameter {name!r} that cannot be filled. {suggest(name, RESET_PARAMETERS)}"
                )

    async def play(self, session: Session) -> Outcome:
        return await on_thread(session, partial(self._episode, session))

    def _episode(self, session: Session, ask: Asker) -> Outcome:
        row, world = session.order.row, self._class(**self.kwargs)
        # A group's members meet the same world, so that only their replies set them apart.
        seed = hash((session.rules.job.config.run.seed, session.order.training, session.order.visit)) % 2**31
        offered = dict(zip(RESET_PARAMETERS, (session.messages, row.label, row.metadata, seed), strict=True))
        try:
            opening = resolved(world.reset(**{name: copy.deepcopy(offered[name]) for name in self._wanted}))
            return converse(ask, world, opening if _is_messages(opening) else session.messages + _heard(opening))
        finally:
            if hasattr(world, "close"):
                resolved(world.close())


def converse(ask: Asker, world: Any, messages: list[Message]) -> Outcome:
    """Until `world.step` says that it is done, or a limit is reached."""
    rewards: list[float | None] = []
    details: dict[str, float] = {}
    is_done = False
    while not is_done:
        try:
            turn = ask(Ask(messages, getattr(world, "tools", None)))
        except LimitReached:
            break
        match resolved(world.step(copy.deepcopy(turn.message) | {"malformed": turn.is_malformed})):
            case observation, given, is_done:
                reward, more = read_reward(given)
            case other:
                raise UserError(f"An environment's step must give (observation, reward, done), not {other!r:.80}.")
        rewards.append(reward)
        details |= more
        messages = [*messages, turn.message, *_heard(observation)]
    given = [reward for reward in rewards if reward is not None]
    return Outcome(sum(given) if given else None, details, {"rewards": rewards})


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _heard(observation: Any) -> list[Message]:
    if observation is None:
        return []
    return observation if _is_messages(observation) else [{"role": "user", "content": content_of(observation)}]
