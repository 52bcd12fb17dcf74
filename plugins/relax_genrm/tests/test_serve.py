"""One real `relax serve`, with two embedded judges and one at a URL."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
import torch
from relax_genrm.client import Client, ServiceError
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax_core.cli import main

CHAT = [{"role": "user", "content": "Well?"}]


@contextmanager
def serving(judges, folder, *flags, token=""):
    (folder / "judges.yaml").write_text(json.dumps({"judges": judges}))
    command = [sys.executable, "-m", "relax_core", "serve", str(folder / "judges.yaml"), "--port", "0", *flags]
    environment = os.environ | {"RELAX_SERVE_TOKEN": token, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def greedy(path):
    tokenizer, network = AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path)
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]])
    answer = network.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True).strip()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_the_service(model, scripted, tmp_path):
    release = threading.Event()
    remote = scripted(lambda _: release.wait(30) and " remote \n")
    sampling = {"temperature": 0, "max_new_tokens": 8}
    judges = {"__default__": {"model": model(1), "sampling": sampling}, "safety": {"model": model(2)}}
    flags = ["--max-requests", "2", "--max-body-bytes", "5000"]
    with serving(judges | {"remote": remote.judge}, tmp_path, *flags) as url, Client(url, attempts=1) as client:

        def status(content=None, headers=None, **body):
            content = content or json.dumps({"messages": CHAT} | body)
            return httpx2.post(f"{url}/genrm/generate", content=content, headers=headers).status_code

        assert client.generate(CHAT) == greedy(model(1)) != greedy(model(2))
        assert client.generate(CHAT, "safety", **sampling) == greedy(model(2))
        with pytest.raises(ServiceError, match=r'404.*"route_keys":\["__default__","safety","remote"\]'):
            client.generate(CHAT, "nobody")

        for bad in ({"temperature": -1}, {"temprature": 1}, {"max_new_tokens": "8"}, {"top_k": 5}):
            assert status(sampling_params=bad) == 422
        for bad in ([], "hi", [{"role": "user", "content": "\ud800"}], [{"role": "user", "content": "x" * 2000}]):
            assert status(messages=bad) == 422
        assert status(b"{not json") == status(b"\xff") == status(b"[" * 4000) == 422
        assert status(b" " * 5001) == status(iter([b" " * 3000] * 2)) == 413
        assert status(headers={"Origin": "http://page.example"}) == status(headers={"Host": "page.example"}) == 403
        assert status(sampling_params={"temperature": 1e-30, "top_p": 1e-30, "top_k": -1}) == 200

        with ThreadPoolExecutor(3) as threads, Client(url) as patient:
            held = [threads.submit(client.generate, CHAT, "remote") for _ in range(2)]
            until(lambda: len(remote.requests) == 2)
            assert (status(route_key="remote"), status()) == (429, 200)
            held.append(threads.submit(patient.generate, CHAT, "remote"))
            until(lambda: client.metrics()["instances"]["remote"]["rejected"] > 1)
            release.set()
            assert [answer.result() for answer in held] == ["remote"] * 3

        assert client.health()["status"] == "healthy"
        remote.stop()
        until(lambda: client.health()["status"] == "unhealthy")
        assert [each["live_engines"] for each in client.health()["instances"].values()] == [1, 1, 0]
        assert (status(route_key="remote"), status()) == (503, 200)
        remote.start()
        until(lambda: status(route_key="remote") == 200)

        metrics = client.metrics()
        assert (metrics["service"], metrics["model_path"], metrics["num_engines"]) == ("genrm", model(1), 1)
        assert [each["answered"] for each in metrics["instances"].values()] == [4, 1, 4]
        schema = httpx2.get(f"{url}/openapi.json").json()
        assert {"404", "413", "429", "503"} < schema["paths"]["/generate"]["post"]["responses"].keys()
        assert schema["components"]["schemas"]["GenerateRequest"]["required"] == ["messages"]


@pytest.mark.slow
def test_a_token_and_no_default(scripted, tmp_path):
    remote = scripted(lambda _: "fine")
    with serving({"a": remote.judge, "b": remote.judge}, tmp_path, token="s3cret") as url:
        for token in ("wrong", None):
            with Client(url, token) as client, pytest.raises(ServiceError, match="401"):
                client.health()
        with Client(url, "s3cret") as client:
            assert client.generate(CHAT, "b") == "fine"
            with pytest.raises(ServiceError, match=r"400.*one of: a, b"):
                client.generate(CHAT)


def test_what_cannot_be_served_is_refused(capsys, monkeypatch):
    monkeypatch.delenv("RELAX_SERVE_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            (["--host", "0.0.0.0"], "Put a token in RELAX_SERVE_TOKEN"),
            (["--port", str(taken.getsockname()[1])], "Cannot listen"),
            (["--port", "70000"], "Cannot listen"),
            (["--port", "0"], "no judges"),
            (["--port", "0", "judges.a.model=x", "judges.a.gpus=-1"], "judges.a.gpus must be at least 1"),
        ):
            assert main(["serve", *arguments]) == 2
            assert message in capsys.readouterr().err


def test_an_embedded_judge_keeps_its_gpu_from_the_pools(model, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    pooled = [f"judges.a.model={model(1)}", "judges.a.gpus=2", "judges.a.engine={name: sglang, command: 'true'}"]
    assert main(["serve", "--port", "0", *pooled, f"judges.b.model={model(2)}"]) == 2
    assert "judges.a.engine: server 1 needs 1 GPU" in capsys.readouterr().err
