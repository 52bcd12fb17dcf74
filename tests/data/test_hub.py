import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

from relax_core import UserError
from relax_core.data.tables import open_table

COMMIT = "a" * 40
SHARDS = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
REPOS = {
    "sharded": [*SHARDS, "data/test-00000-of-00001.jsonl", "README.md"],
    "subsets": ["main/train.jsonl", "socratic/train.jsonl"],
    "plain": ["rows.jsonl", "dataset_infos.json"],
}


def content(name):
    return json.dumps({"file": name}).encode()


def digest(name):
    return hashlib.sha1(content(name)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, _, request = unquote(urlparse(self.path).path).partition("/acme/")[2].partition("/")
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, json.dumps({"id": repo, "sha": COMMIT}).encode()
        if repo not in REPOS:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif request.startswith("tree/"):
            files = [{"type": "file", "path": n, "size": len(content(n)), "oid": digest(n)} for n in REPOS[repo]]
            body = json.dumps(files).encode()
        elif request.startswith("resolve/"):
            name = request.split("/", 2)[2]
            body, headers["ETag"] = content(name), digest(name)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # Both are derived from HF_ENDPOINT at import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("acme/sharded", SHARDS),
        ("acme/sharded:test", ["data/test-00000-of-00001.jsonl"]),
        ("acme/sharded@v1:train@[1:]", SHARDS[1:]),
        ("acme/plain", ["rows.jsonl"]),
        ("hf://datasets/acme/plain/**/*.jsonl", ["rows.jsonl"]),
        ("hf://datasets/acme/subsets/main/*.jsonl", ["main/train.jsonl"]),
    ],
)
def test_only_the_named_files_are_fetched_and_read(tmp_path, path, files):
    table = open_table(path)
    assert [record.columns["file"] for record in table.read(range(len(table)))] == files
    assert len(list(tmp_path.glob("hub/*/snapshots/**/*.*"))) == len(table.index)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("acme/absent", "did not serve"),
        ("acme/subsets", "several subsets.*main/train.jsonl, socratic/train.jsonl"),
        ("acme/sharded:dev", "no files for the split 'dev'"),
        ("hf://datasets/acme/plain/other.jsonl", "no data file"),
        ("acme/mistyped.jsonl", "no data file"),
    ],
)
def test_a_dataset_that_cannot_be_had_says_why(path, cause):
    with pytest.raises(UserError, match=cause):
        open_table(path)
