"""Each weight-sync strategy, on real servers."""

import pytest
import torch

from relax_core import RunError
from relax_core.builtin.sglang.delivery import Checkpoint
from relax_core.cli import main
from relax_core.testing import contracts
from relax_core.testing.contracts.model import requests, sample, versions_of

from .support import ON_SERVERS, OnQwen3, call

pytestmark = ON_SERVERS


class SyncContract(OnQwen3, contracts.WeightSyncContract):
    __test__ = False

    @pytest.fixture(autouse=True)
    def attach(self, servers):
        self.engine = {"name": "sglang", "urls": [server.url for server in servers]}
        self.servers = servers

    def test_a_server_that_lost_the_version_gets_all_of_it_again(self):
        self.engine = {"name": "sglang", "urls": [self.servers[0].url]}
        with self.running_engine() as engine:
            for version in (1, 2):
                self.push(self.changed_weights(version).items(), engine, version)
            call(self.servers[0], "/update_weights_from_disk", model_path=str(self.checkpoint), weight_version="theirs")
            replies = sample(engine, requests())
        assert versions_of(replies) == {2}
        self.assert_sampled_from(self.saved(self.changed_weights(2)), requests(), replies)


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
            broken.pack = lambda weights: broken.again()
            with pytest.raises(RunError, match="No SGLang server takes"), engine.paused():
                engine.publish(lambda engine: broken, [], 1)
            with pytest.raises(RunError):
                engine.submit(requests())


class TestBroadcast(SyncContract):
    __test__ = True
    component = "broadcast"

    @pytest.fixture(autouse=True)
    def use_several_buckets(self):
        self.options = {"bucket_mb": 0.03}


class TestShared(SyncContract):
    __test__ = True
    component = "shared"


class TestDelta(SyncContract):
    __test__ = True
    component = "delta"

    def test_sparse_changes_arrive_bit_for_bit(self):
        def checksum():
            return call(self.servers[0], "/weights_checker", action="checksum").json()["ranks"]

        weights, generator = self.changed_weights(), torch.Generator().manual_seed(0)
        with self.running_engine() as engine:
            for version in range(4):
                for weight in weights.values():
                    weight += torch.rand(weight.shape, generator=generator) < 0.02
                self.push(weights.items(), engine, version)
            patched = checksum()
        with self.running_engine(self.saved(weights)):
            assert checksum() == patched


@pytest.fixture
def on_both_servers(servers, qwen3):
    return [f"model.path={qwen3}", "engine.name=sglang", f"engine.urls=[{','.join(server.url for server in servers)}]"]


@pytest.mark.parametrize(
    "settings",
    [
        "eval.holdout=2 rollout.top_p=0.9",
        "rollout.temperature=0.7 model.lora.rank=2 weight_sync.name=broadcast",
        "model.lora.rank=2 model.lora.alpha=3 weight_sync.name=adapter",
        "weight_sync.name=delta",
        "engine.colocated=true eval.holdout=2 eval.every=1 run.ranks=2",
    ],
)
def test_the_trainer_agrees_with_the_servers_after_updates(train, servers, on_both_servers, settings):
    run = train(*on_both_servers, *settings.split())
    assert min(run.series("grad_norm")) > 0
    assert max(run.series("logprob_gap")) < 1e-4
    assert max(run.series("staleness/max")) == 0
    key = servers[0].key.encode()
    assert not [path for path in run.folder.rglob("*") if path.is_file() and key in path.read_bytes()]


@pytest.mark.parametrize("colocated", [False, True])
def test_an_async_run_resumes_and_agrees_once_its_weights_stand_still(train, run_settings, on_both_servers, colocated):
    """While the weights move, the gap of an async run also holds their drift."""
    settings = [*on_both_servers, "rollout.staleness=1", f"engine.colocated={colocated}"]
    run = train(*settings)
    resuming = [f"run.dir={run.folder}", "run.steps=6", "optim.lr=0", "checkpoint.accept=[optim.lr]"]
    assert main(["train", *run_settings, *settings, *resuming]) == 0
    metrics = run.lines("metrics.jsonl")
    assert max(line["staleness/max"] for line in metrics) == 1
    assert metrics[0]["grad_norm"] > 0 and all(line["logprob_gap"] < 1e-4 for line in (metrics[0], *metrics[4:]))
    assert [group["group"] for step in range(1, 7) for group in run.groups(step)] == list(range(24))
