"""Real servers that come, go and die."""

import json
import subprocess
import sys

import httpx2
import pytest

from relax_core.interfaces.engine import Request
from relax_core.serving.process import free_port
from relax_core.testing.contracts.model import PROMPTS, ModelContract, ids_of, requests, sample, versions_of

from .support import ON_SERVERS, PATIENCE_SECONDS, OnQwen3, eventually, has_ended, is_decoding, processes_of

pytestmark = ON_SERVERS


class TestPool(OnQwen3, ModelContract):
    kind, component = "weight_sync", "broadcast"

    @pytest.fixture(autouse=True)
    def give_new_weights(self, launched, _use_temporary_folder):
        self.engine, self.pool = launched, launched.fleet.pool
        eventually(lambda: len(self.pool.servers) == 2)
        self.current = self.push(1)

    def push(self, version, seed=None):
        weights = self.changed_weights(seed or version)
        with self.engine.paused():
            self.subject.push(weights.items(), self.engine, version)
        return self.saved(weights)

    def served(self, asked):
        before = [server.served for server in self.pool.servers]
        self.assert_sampled_from(self.current, asked, sample(self.engine, asked))
        return [server.served - count for server, count in zip(self.pool.servers, before, strict=True)]

    def test_a_group_stays_together_and_groups_are_balanced(self):
        assert sorted(self.served([Request(PROMPTS[0], 2, seed) for seed in range(4)])) == [0, 4]
        assert self.served([Request(prompt, 2, seed) for prompt in PROMPTS for seed in range(3)]) == [6, 6]

    def test_a_conversation_stays_on_its_server(self):
        turns = [Request(prompt, 2, seed=0, conversation="one") for prompt in PROMPTS]
        assert sorted(self.served(turns)) == [0, 4]

    def test_servers_listen_on_loopback_and_guard_their_admin_routes(self):
        for server in self.pool.servers:
            processes = processes_of(server)
            sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            assert server.key not in " ".join(word for process in processes for word in process.cmdline())
            assert httpx2.post(server.url + "/continue_generation", json={}, trust_env=False).status_code == 401

    def test_a_killed_server_loses_no_sample_and_returns_with_current_weights(self):
        asked = [Request(prompt, 40, seed) for prompt in PROMPTS for seed in range(2)]
        undisturbed = sample(self.engine, asked)
        victim, survivor = self.pool.servers
        processes = processes_of(victim)
        futures = self.engine.submit(asked)
        eventually(lambda: victim.load)
        with self.engine.paused():
            processes[0].kill()
            # The same weights again, so that the replies stay comparable. The pool finds out during this update.
            self.push(2, seed=1)
        assert ids_of([future.result(PATIENCE_SECONDS) for future in futures]) == ids_of(undisturbed)
        assert self.pool.servers == [survivor]
        eventually(lambda: all(map(has_ended, processes)))

        self.current = self.push(3)
        eventually(lambda: len(self.pool.servers) == 2)
        assert self.served(requests()) == [2, 2]
        assert versions_of(sample(self.engine, requests())) == {3}

    @pytest.mark.long
    def test_a_server_that_is_told_to_stop_finishes_its_requests(self):
        request = Request(PROMPTS[0], 50, seed=0)
        futures = self.engine.submit([request] * 64)
        eventually(lambda: any(map(is_decoding, self.pool.servers)))
        (victim,) = (server for server in self.pool.servers if server.load)
        served = victim.served
        processes_of(victim)[0].terminate()
        self.assert_sampled_from(self.current, [request] * 64, [future.result(PATIENCE_SECONDS) for future in futures])
        assert victim.served == served + 64
        eventually(lambda: victim.lost.done() and len(self.pool.servers) == 2)


def test_scaling_out_and_in_during_a_run_loses_and_repeats_no_sample(run_settings, servers, qwen3, tmp_path):
    """Two ranks train while the second server comes and goes, at whatever point of a step or an update."""
    first, second = servers
    address, folder = f"127.0.0.1:{free_port('127.0.0.1')}", tmp_path / "run"
    settings = [f"model.path={qwen3}", "engine.name=sglang", f"engine.urls=[{first.url}]", f"engine.control={address}"]
    settings += ["run.ranks=2", "run.steps=10000", "rollout.max_tokens=24", "weight_sync.name=broadcast"]
    client = httpx2.Client(
        base_url=f"http://{address}/rollout", headers={"Authorization": f"Bearer {first.key}"}, trust_env=False
    )

    def steps():
        assert run.poll() is None
        return len((folder / "metrics.jsonl").read_bytes().splitlines()) if (folder / "metrics.jsonl").exists() else 0

    def scale(direction, outcome, **body):
        started = client.post(f"/scale_{direction}", json={"engine_urls": [second.url], **body}).raise_for_status()
        route = f"/scale_{direction}/{started.json()['request_id']}"
        eventually(lambda: (about := client.get(route).json())["updated_at"] > about["created_at"])
        assert client.get(route).json()["status"] == outcome

    with client, subprocess.Popen([sys.executable, "-m", "relax_core", "train", *run_settings, *settings]) as run:
        try:
            eventually(steps)
            for force in (False, True):
                scale("out", "ACTIVE")
                assert client.get("/engines").json()["total_engines"] == 2
                then = steps()
                eventually(lambda: steps() > then + 1 and is_decoding(second))  # noqa: B023
                scale("in", "COMPLETED", force=force)
            then = steps()
            eventually(lambda: steps() > then)
        finally:
            run.terminate()
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    files = sorted((folder / "rollouts").iterdir())
    groups = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert [group["group"] for group in groups] == list(range(4 * len(metrics)))
    assert all([reply["versions"] for reply in group["replies"]] == [[group["group"] // 4]] * 4 for group in groups)
