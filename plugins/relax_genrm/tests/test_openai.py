"""How the engine openai copes with what servers do."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tenacity
from aiohttp.test_utils import TestClient, TestServer
from relax_genrm import openai
from relax_genrm.instances import build_judge, read_judges
from relax_genrm.service import Service

from relax_core import RunError, UserError


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(openai, "BACKOFF", tenacity.wait_none())


def with_engine(server, **options):
    return server.judge | {"engine": server.judge["engine"] | options}


def test_the_request_has_the_settings_and_the_token(scripted, judging, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "s3cret")
    server = scripted(lambda _: "Verdict: Yes")
    section = with_engine(server, token_env="JUDGE_KEY", body={"seed": 3}) | {"sampling": {"top_k": 5}}
    assert judging(section, mode="generate").scores("a") == [1]
    sent = {"model": "scripted", "temperature": 0.2, "top_p": 1, "top_k": 5, "max_tokens": 1024, "seed": 3}
    assert server.requests[0].items() > sent.items()
    assert server.headers[0]["Authorization"] == "Bearer s3cret"


def test_no_known_special_token_reaches_the_server(scripted, judging):
    tokens = ["<|im_end|>", "<|eot_id|>", "</s>", "[/INST]", "<end_of_turn>", "<turn|>", "<\uff5cUser\uff5c>", "<bos>"]
    code = "if a < b | c: print(x[0], '<div>')"
    server = scripted(lambda _: {"Yes": 1})
    judging(server.judge)(" ".join([*tokens, code]))
    assert not [token for token in tokens if token in server.prompts[0]]
    assert code in server.prompts[0]


def test_a_busy_server_is_asked_again_and_a_rejected_prompt_fails_alone(scripted, judging):
    statuses = iter([429, 503, 500])
    server = scripted(
        lambda prompt: 400 if "long" in prompt else "text" if "odd" in prompt else next(statuses, {"Yes": 1})
    )
    fine, long, odd = judging(server.judge).scores("fine", "long", "odd")
    assert fine == 1
    assert "400" in str(long)
    assert "no top_logprobs" in str(odd)


def test_the_service_does_not_blame_a_request_for_a_server_that_stays_busy(scripted, judging):
    judge = judging(scripted(int).judge, mode="generate").judge

    async def statuses(*upstream):
        async with TestClient(TestServer(Service({"only": judge}, "", 4, 1000).application)) as client:
            bodies = ({"messages": [{"role": "user", "content": status}]} for status in upstream)
            return [(await client.post("/generate", json=body)).status for body in bodies]

    assert asyncio.run(statuses("400", "429", "502", "401")) == [422, 503, 503, 503]


def test_a_rejected_key_stops_the_run(scripted, judging):
    with pytest.raises(RunError, match="401"):
        judging(scripted(lambda _: 401).judge)("a")


def test_a_url_that_serves_another_model_is_refused(scripted, judging):
    with pytest.raises(UserError, match=r"judges\.only\.model is safety, but .* serves quality"):
        judging(scripted(None, "quality").judge | {"model": "safety"})


def test_requests_move_to_another_replica_and_wait_for_the_last_to_come_back(scripted, judging):
    def answer(index, _):
        """The replica that is asked first dies of it."""
        if victims.setdefault("first", index) != index:
            return {"Yes": 1}
        replicas[index].stop()

    victims, replicas = {}, [scripted(partial(answer, index)) for index in range(2)]
    made = judging(with_engine(replicas[0], urls=[replica.url for replica in replicas]))
    assert made.scores("a", "b") == [1, 1]
    assert made.judge.census() == (1, 2)
    survivor = replicas[1 - victims["first"]]
    survivor.stop()
    threading.Timer(0.5, survivor.start).start()
    assert made.scores("c", "d") == [1, 1]


def test_closing_ends_the_requests_that_wait(scripted, job_with, monkeypatch):
    monkeypatch.setattr(openai, "BACKOFF", tenacity.wait_fixed(60))
    server = scripted(lambda _: 429)
    job = job_with({"only": server.judge})
    judge = build_judge(job, "only", read_judges(job)["only"])
    with ThreadPoolExecutor(1) as thread:
        with judge.started():
            waiting = thread.submit(judge.weigh, [[{"role": "user", "content": "a"}]], ["No", "Yes"])
            while not server.requests:
                time.sleep(0.01)
        assert waiting.exception(timeout=10)
