"""The model calls Python functions until it gives an answer."""

from dataclasses import dataclass

from relax_agents.environments import Environment, Outcome, Setup
from relax_agents.environments.python import converse
from relax_agents.environments.threads import on_thread
from relax_agents.session import Session
from relax_agents.toolbox import Toolbox
from relax_core import UserError, option
from relax_core.data.conversation import Message
from relax_core.importing import import_function


class UntilAnswered:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self.tools = toolbox, toolbox.schemas

    def step(self, reply: Message) -> tuple[list[Message], None, bool]:
        answers = self._toolbox.answer(reply)
        return answers, None, not answers


@dataclass
class Tools(Environment):
    gives_reward = False

    functions: list[str] = option([], "Each as file.py:function or package.module:function.")

    def prepare(self, setup: Setup) -> None:
        if not self.functions:
            raise UserError("functions is required.")
        setup.framing.require_parser()
        self._world = UntilAnswered(Toolbox(map(import_function, self.functions)))

    async def play(self, session: Session) -> Outcome:
        return await on_thread(session, lambda ask: converse(ask, self._world, session.messages))
