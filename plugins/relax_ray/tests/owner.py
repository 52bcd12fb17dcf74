"""Stands where a first rank does, with small HTTP servers: `owner.py WAIT DEMAND...`, each demand as JSON.

It prints its plan. Then it obeys the lines of stdin, each `start`, `stop` or `look`, a pool's key and an index.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

from relax_ray.launcher import Ray

from relax_core.interfaces.launcher import Demand
from relax_core.serving.process import Program
from relax_core.serving.server import ServerError

# It has a child, as a model server does, and answers with its process id.
SERVER = """
import os, socket, subprocess, sys
subprocess.Popen(["sleep", "600"])
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
print("listening", flush=True)
while True:
    with listener.accept()[0] as client:
        client.recv(65536)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % os.getpid())
"""


class Small(Program):
    def invocation(self, host, port, folder):
        return [sys.executable, "-ISc", SERVER, host, str(port)], {"FOLDER": str(folder)}


async def obey(launcher, job):
    blocks, servers = {}, {}
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, key, index = line.split()
        slot, answer = (job.demands[key], int(index)), {}
        if command == "start":
            blocks[slot] = AsyncExitStack()
            try:
                servers[slot] = await blocks[slot].enter_async_context(launcher.running(job, *slot, Small()))
                answer = {"url": servers[slot].url}
            except ServerError as error:
                answer = {"error": str(error)}
        elif command == "stop":
            await blocks.pop(slot).aclose()
        else:
            answer = {"ended": await servers[slot].has_ended(), "log": await servers[slot].log_tail()}
        print(json.dumps(answer), flush=True)
    for block in blocks.values():
        await block.aclose()


if __name__ == "__main__":
    demands = {demand.key: demand for demand in (Demand(**json.loads(word)) for word in sys.argv[2:])}
    job = SimpleNamespace(demands=demands, is_check=False, ranks=SimpleNamespace(on_first=lambda call: call()))
    launcher = Ray(wait=float(sys.argv[1]))
    print(json.dumps(launcher.plan(job)), flush=True)
    asyncio.run(obey(launcher, job))
