"""Any program that calls a model's API. Each episode is one process group, which ends with it."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from relax_agents.environments import AgentFailed, Context, Environment, Outcome, Setup
from relax_agents.environments.threads import on_thread
from relax_agents.gateway import chat
from relax_agents.session import Session
from relax_agents.values import read_reward, strict_json
from relax_core import UserError, option
from relax_core.rank_processes import RANK_VARIABLES

MAX_OUTPUT_BYTES = 64 << 20
LOG_TAIL_BYTES = 400
# An agent may show its variables to the model, and so to the run's records.
WITHHELD = re.compile("|".join([".*(KEY|TOKEN|SECRET|PASSWORD)", "RELAX_.*", *RANK_VARIABLES]), re.IGNORECASE)

# Its input is a pipe from Relax. That closes even if Relax is killed, and the watcher then kills the group.
GUARD = """
exec 3<&0 </dev/null
(read -r _ <&3; kill -9 0) &
"$@" 3<&-
status=$?
{ kill $!; wait $!; } 2>/dev/null
exit $status
"""


@dataclass
class Command(Environment):
    uses_gateway = True

    run: list[str] = option([], "The program and its arguments.")
    env: dict[str, str] = option({}, "More environment variables, and any secrets that it needs.")

    def prepare(self, setup: Setup) -> None:
        if not self.run:
            raise UserError("run is required, as in run=[python,agent.py].")
        if not shutil.which(self.run[0], path=self.env.get("PATH")):
            raise UserError(f"there is no program {self.run[0]!r}.")

    async def play(self, session: Session) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="relax-agent-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "input.json").write_text(await asyncio.to_thread(_input, session))
            status = await self._run(session, folder)
            # An agent may well die of a reply that is cut off, or of the error that tells it of a limit.
            if status and not session.limit:
                raise AgentFailed(f"{self.run[0]} ended with status {status}. {_tail(folder / 'log')}")
            try:
                return _outcome(session, folder / "output.json")
            except (ValueError, TypeError, KeyError, UserError) as error:
                raise AgentFailed(f"RELAX_OUTPUT_JSON cannot be read: {error}") from error

    async def _run(self, session: Session, folder: Path) -> int:
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                ["sh", "-c", GUARD, "sh", *self.run], env=self._variables(session, folder), start_new_session=True,
                stdin=subprocess.PIPE, stdout=log, stderr=log,
            )  # fmt: skip
        try:
            return await on_thread(session, lambda _: process.wait())
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            assert process.stdin
            process.stdin.close()
            process.wait()

    def _variables(self, session: Session, folder: Path) -> dict[str, str]:
        order, url, key = session.order, session.base_url, session.key
        direct = ",".join(
            filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), urlsplit(url).hostname])
        )
        own = {
            "RELAX_BASE_URL": url,
            "RELAX_SESSION_ID": key,
            "RELAX_INPUT_JSON": str(folder / "input.json"),
            "RELAX_OUTPUT_JSON": str(folder / "output.json"),
            "RELAX_SESSION_IO_DIR": str(folder),
            "RELAX_GROUP_ID": str(order.visit),
            "RELAX_ROLLOUT_MODE": "train" if order.training else "eval",
        }
        # The official clients read these, so an agent needs no change, and the user's own keys are not spent.
        clients = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "no_proxy": direct, "NO_PROXY": direct}
        clients |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), key)
        inherited = {name: value for name, value in os.environ.items() if not WITHHELD.fullmatch(name)}
        return inherited | clients | self.env | own


def _input(session: Session) -> str:
    row = session.order.row
    messages = list(map(chat.write_message, session.messages))
    return json.dumps({"messages": messages, "metadata": row.metadata, "label": row.label}, default=str)


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").strip()


def _outcome(session: Session, path: Path) -> Outcome:
    if path.is_file() and path.stat().st_size > MAX_OUTPUT_BYTES:
        raise ValueError(f"it is larger than {MAX_OUTPUT_BYTES >> 20} MiB")
    data = path.read_bytes().strip() if path.is_file() else b""
    try:
        records = [strict_json(data or b"{}")]
    except json.JSONDecodeError:
        records = [strict_json(line) for line in data.splitlines() if line.strip()]
    if not all(isinstance(record, dict) and isinstance(record.get("metadata") or {}, dict) for record in records):
        raise ValueError("each record, and its metadata, must be an object")
    if len(records) == 1 and "messages" not in records[0]:
        return Outcome(*read_reward(records[0].get("reward")), records[0].get("metadata") or {})
    contexts = [_context(session, record) for record in records]
    if len({context.name for context in contexts}) < len(contexts):
        raise ValueError("each conversation needs a name of its own")
    logged = [read_reward(record.get("reward"))[1] for record in records]
    details = {name: fmean(each[name] for each in logged if name in each) for name in ChainMap(*logged)}
    return Outcome(details=details, contexts=contexts)


def _context(session: Session, record: dict[str, Any]) -> Context:
    name = None if record.get("name") is None else str(record["name"])
    ask = chat.read_conversation(record)
    place = session.forest.locate(session.conversation(ask))
    if not place.parent or any(message["role"] == "assistant" for message in ask.messages[place.known :]):
        raise ValueError(f"the messages and tools of {name!r} are not those of a conversation that the model had")
    return Context(name, place.parent, read_reward(record.get("reward"))[0], record.get("metadata") or {})
