"""The engine sglang and its weight-sync strategies, on real servers."""

import time
from contextlib import closing

import httpx2
import numpy as np
import psutil
import pytest
from safetensors.torch import load_file, save_file

from relax_core import RunError, UserError
from relax_core.builtin.sglang.delivery import Checkpoint
from relax_core.cli import main
from relax_core.interfaces.engine import Request
from relax_core.testing import contracts
from relax_core.testing.contracts.model import PROMPTS, ModelContract, ids_of, requests, sample, versions_of
from relax_core.testing.tiny import VOCAB_SIZE, tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sglang")]

PATIENCE_SECONDS = 300


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def call(server, route, **body):
    headers = {"Authorization": f"Bearer {server.key}"}
    return httpx2.post(server.url + route, json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()


def processes_of(server):
    """The HTTP server and its workers."""
    port = server.url.rpartition(":")[2]
    (keeper,) = (child for child in psutil.Process().children() if child.cmdline()[-1:] == [port])
    return keeper.children(recursive=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_decoding(server):
    loads = httpx2.get(server.url + "/v1/loads", trust_env=False, timeout=60).json()["loads"]
    return loads[0]["num_running_reqs"] > 0


class OnQwen3:
    model_type, tolerance = "qwen3", 1e-4


class TestEngine(OnQwen3, contracts.EngineContract):
    component = "sglang"

    @pytest.fixture(autouse=True)
    def attach(self, url, launched):
        self.options, self.server = {"urls": [url]}, launched.fleet.pool.servers[0]

    def test_logprobs_are_those_of_the_nucleus(self):
        with self.running_engine() as engine, pytest.raises(ValueError, match="top-p"):
            engine.submit(requests(top_p=0.8))

    def test_an_id_outside_the_vocabulary_is_not_sent(self):
        with self.running_engine() as engine:
            for token in (-1, VOCAB_SIZE, 10**6):
                with pytest.raises(ValueError, match="outside"):
                    engine.submit([Request(np.array([5, token], np.int32), 2, seed=0)])
            assert len(sample(engine, requests())) == len(PROMPTS)

    def test_the_models_own_end_token_ends_no_reply_unasked(self):
        asked = [Request(PROMPTS[0], 40, seed, temperature=3.0) for seed in range(24)]
        never_drawn = frozenset({VOCAB_SIZE})
        with self.running_engine() as engine:
            plain = [(request, reply) for request, reply in zip(asked, sample(engine, asked), strict=True)]
            request, reply = next(pair for pair in plain if 0 in pair[1].ids[:-1])
            again = sample(engine, [Request(request.prompt, 40, request.seed, 3.0, stop_ids=never_drawn)])
        assert ids_of(again) == ids_of([reply])
        self.assert_sampled_from(self.checkpoint, [request], again)

    def test_each_span_of_a_reply_comes_from_its_own_weights(self):
        weights, request = self.changed_weights(), Request(PROMPTS[0], 300, seed=0)
        with closing(self.job.component("engine").start(self.job, 400)) as engine:
            with engine.paused():
                engine.load_weights(self.changed_weights(1).items(), 1)
            (future,) = engine.submit([request])
            eventually(lambda: is_decoding(self.server))
            with engine.paused():
                engine.load_weights(weights.items(), 2)
            reply = future.result(PATIENCE_SECONDS)
        old = reply.versions.tolist().count(1)
        assert 0 < old < 300 and reply.versions.tolist() == [1] * old + [2] * (300 - old)
        for span, source in ((slice(old), self.changed_weights(1)), (slice(old, None), weights)):
            policy = self.policy(self.plain_forward(self.saved(source)), np.concatenate([PROMPTS[0], reply.ids[:-1]]))
            expected = policy[len(PROMPTS[0]) - 1 :][range(300), reply.ids.tolist()]
            assert reply.logprobs[span].tolist() == pytest.approx(expected[span].tolist(), abs=self.tolerance)

    def test_an_update_that_is_rejected_changes_nothing(self):
        with self.running_engine() as engine:
            with engine.paused(), pytest.raises(ValueError, match="lacks"):
                engine.load_weights(list(self.changed_weights().items())[:-1], 1)
            self.assert_sampled_from(self.checkpoint, requests(), sample(engine, requests()))

    def test_foreign_weights_are_never_sampled_from(self):
        foreign = self.saved(self.changed_weights())
        with self.running_engine() as engine:
            call(self.server, "/update_weights_from_disk", model_path=str(foreign), weight_version="theirs")
            self.assert_sampled_from(self.checkpoint, requests(), sample(engine, requests()))

    def test_a_server_that_a_killed_run_left_in_an_update_is_usable(self):
        call(self.server, "/pause_generation", mode="retract")
        call(self.server, "/begin_weight_update")
        with self.running_engine() as engine:
            self.assert_sampled_from(self.checkpoint, requests(), sample(engine, requests()))

    def test_a_server_that_does_not_fit_is_refused(self, tiny, monkeypatch):
        with pytest.raises(UserError, match="serves a qwen3 model"):
            self.running_engine(tiny("llama"))
        with pytest.raises(UserError, match="holds 1024 tokens"):
            self.job.component("engine").start(self.job, 2000)
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another")
        with pytest.raises(UserError, match="401"):
            self.running_engine()


class SyncContract(OnQwen3, contracts.WeightSyncContract):
    __test__ = False

    @pytest.fixture(autouse=True)
    def attach(self, url):
        self.engine = {"name": "sglang", "urls": [url]}


class TestFiles(SyncContract):
    __test__ = True
    component = "files"

    def test_only_the_current_version_stays_on_disk(self):
        self.subject.dir = str(folder := self.folder / "shared")
        with self.running_engine() as engine:
            for version in range(3):
                self.push(self.changed_weights(version).items(), engine, version)
            (current,) = folder.iterdir()
            # What a killed run leaves: the same files, which nobody has locked.
            abandoned = current.with_name(current.name + "x")
            abandoned.mkdir()
            (abandoned / "model.safetensors").touch()
            self.push(self.changed_weights().items(), engine, 3)
            assert len(list(folder.iterdir())) == 1
        assert not list(folder.iterdir())

    def test_weights_that_no_server_takes_end_the_engine(self):
        with self.running_engine() as engine:
            broken = Checkpoint(str(self.folder / "absent"))
            with pytest.raises(RunError, match="No SGLang server takes"), engine.paused():
                engine.publish(broken, 1)
            with pytest.raises(RunError):
                engine.submit(requests())


class TestBroadcast(SyncContract):
    __test__ = True
    component = "broadcast"

    @pytest.fixture(autouse=True)
    def use_several_buckets(self):
        self.options = {"bucket_mb": 0.03}

    def test_a_name_that_the_checkpoint_lacks_is_not_sent(self):
        file = self.checkpoint / "model.safetensors"
        save_file({name.removeprefix("model."): x.clone() for name, x in load_file(file).items()}, file)
        with self.running_engine() as engine, pytest.raises(UserError, match="another name"):
            self.push(self.changed_weights().items(), engine, 1)


@pytest.fixture
def on_both_servers(launched, url, qwen3):
    urls = ",".join(server.url for server in launched.fleet.pool.servers)
    return [f"model.path={qwen3}", "engine.name=sglang", f"engine.urls=[{urls}]"]


@pytest.mark.parametrize(
    "settings", [["eval.holdout=2"], ["rollout.temperature=0.7", "model.lora.rank=2", "weight_sync.name=broadcast"]]
)
def test_the_trainer_agrees_with_the_servers_after_updates(train, launched, on_both_servers, settings):
    run = train(*on_both_servers, *settings)
    assert min(run.series("grad_norm")) > 0
    assert max(run.series("logprob_gap")) < 1e-4
    key = launched.fleet.pool.servers[0].key.encode()
    assert not [path for path in run.folder.rglob("*") if path.is_file() and key in path.read_bytes()]


def test_an_async_run_resumes_and_agrees_once_its_weights_stand_still(train, run_settings, on_both_servers):
    """While the weights move, the gap of an async run also holds their drift."""
    settings = [*on_both_servers, "rollout.staleness=1"]
    run = train(*settings)
    resuming = [f"run.dir={run.folder}", "run.steps=6", "optim.lr=0", "checkpoint.accept=[optim.lr]"]
    assert main(["train", *run_settings, *settings, *resuming]) == 0
    metrics = run.lines("metrics.jsonl")
    assert max(line["staleness/max"] for line in metrics) == 1
    assert metrics[0]["grad_norm"] > 0 and all(line["logprob_gap"] < 1e-4 for line in (metrics[0], *metrics[4:]))
    assert [group["group"] for step in range(1, 7) for group in run.groups(step)] == list(range(24))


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


def test_a_hung_server_ends_the_run_if_it_is_the_only_one(launched, url, qwen3):
    job = tiny_job(qwen3)
    workers = processes_of(launched.fleet.pool.servers[0])
    (scheduler,) = (process for process in workers if "scheduler" in " ".join(process.cmdline()))
    with closing(job.build("engine", "sglang", {"urls": [url], "timeout": 1}, key="engine").start(job, 64)) as engine:
        scheduler.suspend()
        try:
            with pytest.raises(RunError, match="No SGLang server is left"):
                sample(engine, requests())
        finally:
            scheduler.resume()
