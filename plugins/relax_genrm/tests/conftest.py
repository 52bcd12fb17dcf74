import json
import math
import os
import threading
from contextlib import ExitStack
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from relax_core.config import Config
from relax_core.config_parser import parse_options
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.registry import Registry
from relax_core.testing.tiny import write_tiny_model

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    """For a run outside the repository."""
    for marker in ("slow: takes ten seconds or more", "long: too large for CI"):
        config.addinivalue_line("markers", marker)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny checkpoint. Each seed is another model."""
    return cache(lambda seed=0, **settings: str(write_tiny_model(tmp_path_factory.mktemp("m"), seed=seed, **settings)))


class Scripted:
    """An OpenAI-compatible server whose answers a test writes.

    `answer` maps the prompt to text, to {token: probability}, to a whole choice in a list, or to an HTTP status.
    """

    def __init__(self, answer, name="scripted"):
        self.answer, self.name, self.requests, self.headers, self.port = answer, name, [], [], 0
        self.start()

    @property
    def judge(self):
        return {"model": self.name, "engine": {"name": "openai", "urls": [self.url]}}

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def start(self):
        scripted = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send(200, {"data": [{"id": scripted.name}]})

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                scripted.requests.append(request)
                scripted.headers.append(self.headers)
                answer = scripted.answer(request["messages"][-1]["content"])
                if isinstance(answer, int):
                    self.send(answer, {"error": "refused"})
                elif answer is not None:  # With None the connection just closes.
                    self.send(200, {"choices": answer if isinstance(answer, list) else [_choice(answer)]})

            def send(self, status, body):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


def _choice(answer):
    if isinstance(answer, str):
        return {"message": {"content": answer}, "finish_reason": "stop"}
    likely = [{"token": token, "logprob": math.log(share)} for token, share in answer.items()]
    return {"logprobs": {"content": [{"top_logprobs": likely}]}}


@pytest.fixture
def scripted():
    servers = []
    yield lambda *arguments: servers.append(Scripted(*arguments)) or servers[-1]
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def job_with():
    registry = Registry()
    base = {"model": {"path": "unused", "dtype": "float32", "compile": False}, "rollout": {"max_tokens": 16}}
    return lambda judges: Job(parse_options(Config, base, {"judges": judges}), registry)


class Judging:
    """A judged reward by itself."""

    def __init__(self, job, name, options):
        self.resources = {}
        self.reward = job.build("reward", name, options, key="reward")
        self.reward.prepare(job, self.resources)
        (self.judge,) = self.resources.values()

    def __call__(self, *texts, prompt="Why?", label=None, step=1, **columns):
        row = Row(prompt, label, columns, columns, "", "rows.jsonl, row 1")
        self.reward.check(row)
        return self.reward.score([Reply(row, text, [], False, 16, step) for text in texts])

    def scores(self, *texts, **row):
        return [score["score"] if isinstance(score, dict) else score for score in self(*texts, **row)]


@pytest.fixture
def judging(job_with):
    """Starts a judge, given as its section, under a reward with some options."""
    with ExitStack() as stack:

        def start(section, name="judge", **options):
            made = Judging(job_with({"only": section}), name, options)
            stack.enter_context(made.judge.started())
            return made

        yield start


@pytest.fixture
def config_file(model, tmp_path):
    """Writes the config of a short run, with some more sections."""
    rows = [{"prompt": f"{a} plus {b}?", "label": a + b} for a in range(3) for b in range(3)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write(**sections):
        config = {
            "model": {"path": model(), "dtype": "float32", "compile": False},
            "data": {"path": str(tmp_path / "rows.jsonl")},
            "rollout": {"prompts_per_step": 3, "group_size": 4, "max_tokens": 6},
            "optim": {"lr": 0.01},
            "run": {"steps": 3, "dir": str(tmp_path / "run")},
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config | sections))
        return str(tmp_path / "config.yaml")

    return write


@pytest.fixture(scope="session")
def plain_probabilities():
    """What transformers gives for the first token of the answer to a prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    load = cache(lambda path: (AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)))

    @torch.no_grad()
    def probabilities(path, prompt, tokens):
        network, tokenizer = load(path)
        head, body, tail = "<|im_start|>user\n", prompt, "<|im_end|>\n<|im_start|>assistant\n"
        ids = tokenizer.encode(head) + tokenizer.encode(body, split_special_tokens=True) + tokenizer.encode(tail)
        shares = network(torch.tensor([ids])).logits[0, -1].softmax(-1)
        return shares[tokenizer.convert_tokens_to_ids(list(tokens))].tolist()

    return probabilities
