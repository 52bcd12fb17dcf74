"""The model works in a sandboxed shell. When it stops, the row's test gives the reward."""

from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from relax_agents.environments import Environment, Outcome, Setup
from relax_agents.environments.python import converse
from relax_agents.environments.threads import Asker, on_thread
from relax_agents.environments.tools import UntilAnswered
from relax_agents.sandbox import Sandbox, require_sandbox
from relax_agents.session import Session
from relax_agents.toolbox import Toolbox
from relax_core import UserError, option
from relax_core.data.rows import Row


@dataclass
class Shell(Environment):
    command_timeout: float = option(30.0, "Seconds that one command, or the test, may take.", above=0)

    def prepare(self, setup: Setup) -> None:
        setup.framing.require_parser()
        require_sandbox()

    def check(self, row: Row) -> None:
        _files(row)
        if not isinstance(row.metadata.get("test"), str) or not row.metadata["test"].strip():
            raise UserError("the sandbox needs a `test`: a shell command that succeeds if the task is done.")

    async def play(self, session: Session) -> Outcome:
        return await on_thread(session, partial(self._episode, session))

    def _episode(self, session: Session, ask: Asker) -> Outcome:
        row = session.order.row
        with Sandbox(_files(row)) as sandbox:

            def bash(command: str) -> str:
                """Runs a shell command in the working folder, and gives its output.

                Args:
                    command: The command.
                """
                return str(sandbox.run(command, self.command_timeout))

            converse(ask, UntilAnswered(Toolbox([bash])), session.messages)
            return Outcome(float(sandbox.run(row.metadata["test"], self.command_timeout).status == 0))


def _files(row: Row) -> dict[str, str]:
    files: Any = row.metadata.get("files") or {}
    if not isinstance(files, dict) or not all(isinstance(text, str | None) for text in files.values()):
        raise UserError("`files` must map each file's name to its text.")
    for name in files:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not path.name:
            raise UserError(f"the file {name!r:.80} is not inside the working folder.")
    # Parquet gives every row the names of all rows.
    return {name: text for name, text in files.items() if text is not None}
