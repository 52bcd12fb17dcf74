import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from relax_core import UserError


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((request, self.headers["Authorization"]))
        status, body = self.server.answer(request)
        if status:  # Otherwise the connection is dropped.
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.reward = {"name": "http", "url": f"http://127.0.0.1:{server.server_port}/score"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_group_is_posted_at_once_with_the_token(server, scoring, row, replies, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret\n")
    all_arrived = threading.Barrier(4, timeout=10)

    def answer(request):
        all_arrived.wait()
        return 200, request["response"]

    server.answer = answer
    pool = scoring(server.reward | {"token_env": "JUDGE_TOKEN", "attempts": 1})
    verdicts = pool.submit(replies(row("7"), "0.5", "1", '{"score": 2, "acc": 1, "pred": "x"}', "NaN"))()
    assert [verdict.reward for verdict in verdicts] == [0.5, 1, 2, None]
    assert verdicts[2].details == {"http/acc": 1}
    assert ({"prompt": "Why?", "response": "0.5", "label": "7"}, "Bearer s3cret") in server.seen


def test_score_key_picks_from_an_object(server, score, row):
    server.answer = lambda _: (200, '{"acc": 1, "score": -3}')
    assert score(server.reward | {"score_key": "acc"}, row(), "a") == [{"score": 1}]


@pytest.mark.parametrize("status", [429, 503, None])
def test_a_passing_failure_is_retried(server, score, row, status):
    server.answer = lambda _: (status, "busy") if len(server.seen) == 1 else (200, "1")
    assert score(server.reward, row(), "a") == [{"score": 1}]
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, "bad token s3cret", "401: 'bad token ***'"),
        (307, "", "307"),
        (200, "<html>", "not JSON"),
        (200, "null", "no number"),
        (200, '{"reward": 1}', "no number under 'score'"),
        pytest.param(200, "1" + " " * 2**20, "over 1,048,576 bytes", id="huge"),
    ],
)
def test_other_failures_are_not_retried(server, score, row, monkeypatch, status, body, message):
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret")
    server.answer = lambda _: (status, body)
    (error,) = score(server.reward | {"token_env": "JUDGE_TOKEN"}, row(), "a")
    assert message in str(error)
    assert len(server.seen) == 1


def test_attempts_are_bounded(server, score, row):
    server.answer = lambda _: (500, "broken")
    (error,) = score(server.reward | {"attempts": 2}, row(), "a")
    assert "500: 'broken'" in str(error)
    assert len(server.seen) == 2


def test_retries_and_slow_answers_end_at_the_time_limit(server, score, row):
    def answer(request):
        time.sleep(3 * (request["response"] == "slow"))
        return 503 if request["response"] == "busy" else 200, "1"

    server.answer = answer
    started = time.monotonic()
    slow, busy, fine = score(server.reward | {"timeout": 0.8, "attempts": 1000}, row(), "slow", "busy", "fine")
    assert time.monotonic() - started < 2.5
    assert "reward.timeout" in str(slow)
    assert isinstance(busy, Exception)
    assert fine == {"score": 1}


def test_bad_settings_are_refused_without_showing_secrets(server, parts_for, monkeypatch):
    monkeypatch.setenv("TWO_LINES", "s3cret\nmore")
    url = server.reward["url"]
    for section, message in [
        ({"name": "http"}, "reward.url is required"),
        (server.reward | {"url": url.removeprefix("http://")}, "must start with http"),
        (server.reward | {"url": url.replace("//", "//me:s3cret@")}, "holds a login"),
        (server.reward | {"token_env": "s3cret"}, "is not set"),
        (server.reward | {"token_env": "TWO_LINES"}, "one line"),
    ]:
        with pytest.raises(UserError, match=message) as refusal:
            parts_for(section)
        assert "s3cret" not in str(refusal.value)
