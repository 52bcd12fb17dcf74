"""The driver's CPU time for each sample, against simulated SGLang servers: `pool.py SERVERS REQUESTS`."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from aiohttp import web

PROMPT_TOKENS, REPLY_TOKENS, GROUP_SIZE = 256, 256, 8
REPLY_SECONDS = 10  # long enough for all requests to be in flight at once


async def simulate(count: int) -> None:
    """Print the URLs of `count` servers, and serve until stdin closes."""
    answers, in_flight, most = {}, 0, 0

    async def respond(request: web.Request) -> web.Response:
        nonlocal in_flight, most
        body, server = await request.read(), request.host
        if request.path == "/generate":
            size = body.count(b"sampling_seed")
            most = max(most, in_flight := in_flight + size)
            await asyncio.sleep(REPLY_SECONDS)
            in_flight -= size
            return web.Response(body=b"[%b]" % b",".join([answers[server]] * size))
        if request.path == "/update_weight_version":
            spans = [{"version": json.loads(body)["new_version"], "start": 0, "end": REPLY_TOKENS}]
            about = {"output_token_logprobs": [[-1.2345678901234567, 42, None]] * REPLY_TOKENS}
            about |= {"weight_versions": spans, "finish_reason": {"type": "length"}}
            answers[server] = json.dumps({"output_ids": [42] * REPLY_TOKENS, "meta_info": about}).encode()
        loads = [{"num_running_reqs": 0, "num_waiting_reqs": 0}]
        return web.json_response({"model_type": "llama", "max_req_len": 1024, "loads": loads})

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    await (runner := web.ServerRunner(web.Server(respond))).setup()
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    for listener in listeners:
        await web.SockSite(runner, listener, backlog=2048).start()
    print(json.dumps([f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(most)


def measure(servers: int, count: int) -> None:
    import numpy as np

    from relax_core.interfaces.engine import Request
    from relax_core.testing.tiny import tiny_job, write_tiny_model

    os.environ["SGLANG_ADMIN_API_KEY"] = "simulated"
    prompts = np.random.default_rng(0).integers(256, size=(count // GROUP_SIZE, PROMPT_TOKENS), dtype=np.int32)
    requests = [Request(prompt, REPLY_TOKENS, seed) for prompt in prompts for seed in range(GROUP_SIZE)]
    command = [sys.executable, __file__, "simulate", str(servers)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as simulator,
    ):
        job = tiny_job(write_tiny_model(Path(folder)))
        factory = job.build("engine", "sglang", {"urls": json.loads(simulator.stdout.readline())}, key="engine")
        with closing(factory.start(job, PROMPT_TOKENS + REPLY_TOKENS)) as engine:
            started = time.process_time()
            replies = [future.result() for future in engine.submit(requests)]
            milliseconds = 1000 * (time.process_time() - started) / len(replies)
        most = int(simulator.communicate()[0])
    print(
        json.dumps(
            {
                "servers": servers,
                "requests": len(replies),
                "in_flight": most,
                "cpu_ms_per_sample": round(milliseconds, 3),
            }
        )
    )


if __name__ == "__main__":
    if sys.argv[1] == "simulate":
        asyncio.run(simulate(int(sys.argv[2])))
    else:
        measure(int(sys.argv[1]), int(sys.argv[2]))
