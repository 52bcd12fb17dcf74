"""Loads the gateway with concurrent conversations over loopback, on an engine that answers at once.

The figure is the CPU time of the gateway's thread, less the engine's, for each request. It covers HTTP, JSON, the
forest, the chat template, tokenising and building the episodes. The clients run on another thread.
"""

import argparse
import asyncio
import gc
import json
import resource
import threading
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import aiohttp
import psutil
from relax_agents.environments import Outcome
from relax_agents.environments.command import Command
from relax_agents.session import Session
from relax_agents.testing import ScriptedEngine, Stage

from relax_core.data.rows import Row
from relax_core.serving.background import Background
from relax_core.testing.tiny import tiny_job

TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"properties": {"page": {"type": "integer"}}}}}
]
REPLY = 'I will read on. <tool_call>{"name": "look", "arguments": {"page": 7}}</tool_call>'
PAGE = "The quick brown fox jumps over the lazy dog. " * 20


class Engine(ScriptedEngine):
    seconds = 0.0

    def submit(self, requests):
        started = time.thread_time()
        futures = super().submit(requests)
        self.log.clear()
        self.seconds += time.thread_time() - started
        return futures


class Clients(Command):
    """A coroutine for each conversation, since a thousand processes would measure the machine."""

    def begin(self, engine: Engine, turns: int) -> None:
        self.engine, self.turns, self.peak, self.open = engine, turns, 0, 0
        self.marks: list[tuple[int, float]] = []  # the request's bytes, and the gateway's time so far

    async def play(self, session: Session) -> Outcome:
        self.open += 1
        self.peak = max(self.peak, self.open)
        self.clock = time.pthread_getcpuclockid(threading.get_ident())
        await asyncio.wrap_future(self.background.start(self._converse(session.base_url, session.key)))
        self.open -= 1
        return Outcome(1.0)

    def seconds(self) -> float:
        return time.clock_gettime(self.clock) - self.engine.seconds

    async def _converse(self, url: str, key: str) -> None:
        history = [{"role": "user", "content": PAGE}]
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}, raise_for_status=True) as client:
            for _ in range(self.turns):
                body, before = json.dumps({"messages": history, "tools": TOOLS}), self.seconds()
                async with client.post(f"{url}/v1/chat/completions", data=body) as response:
                    reply = (await response.json())["choices"][0]["message"]
                self.marks.append((len(body), self.seconds() - before))
                history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": PAGE}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is read")
    parser.add_argument("--template", type=Path, help="a chat template in place of the model's")
    parser.add_argument("--conversations", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--waves", type=int, default=3)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    limits = f"agent={{concurrency: {args.conversations}, max_turns: 256, max_context: 100000}}"
    job = tiny_job(args.model, ["agent.environments.command.run=[sh]", "run.deterministic=false", limits])
    object.__setattr__(job.model, "context_length", None)
    if args.template:
        job.model.tokenizer.chat_template = args.template.read_text()
    agent, engine, clients = job.component("agent", "conversation"), Engine(job, lambda _: REPLY), Clients()
    agent.prepare(job, rows := [Row(PAGE)])
    agent.built["command"], process = clients, psutil.Process()
    with closing(Background("clients")) as clients.background, closing(agent.start(job, engine)) as player:
        stage = Stage(job, engine, player, rows)
        clients.begin(engine, 1)
        stage.play()
        for _ in range(args.waves):
            clients.begin(engine, args.turns)
            before = clients.seconds()
            assert all(len(episode.samples) == 1 for episode in stage.play(args.conversations))
            each = 1e3 * (clients.seconds() - before) / (args.conversations * args.turns)
            time.sleep(0.5)
            gc.collect()
            left = {
                "sessions": sum(type(each) is Session for each in gc.get_objects()),
                "objects": len(gc.get_objects()),
                "rss_mib": process.memory_info().rss >> 20,
                "files": process.num_fds(),
                "children": len(process.children()),
            }
            print(json.dumps({"at_once": clients.peak, "ms_per_request": round(each, 2), "then": left}), flush=True)

        by_turn = defaultdict(list)
        for _ in range(5):
            clients.begin(engine, 128)
            stage.play()
            for turn in (2, 8, 32, 128):
                by_turn[turn].append(clients.marks[turn - 1])
        for turn, marks in by_turn.items():
            size, seconds = sorted(marks)[2]
            print(json.dumps({"turn": turn, "request_kib": size >> 10, "ms": round(1e3 * seconds, 2)}))


if __name__ == "__main__":
    main()
