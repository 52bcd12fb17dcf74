"""Training against real SGLang servers, on a real cluster of two nodes."""

import json
from contextlib import suppress
from pathlib import Path
from shlex import quote

import httpx2
import psutil
import pytest

from relax_core.serving.process import LOOPBACK, free_port

ROOT = Path(__file__).parents[3]


@pytest.fixture
def sglang(settings):
    if not (ROOT / ".sglang" / "installed.txt").exists():
        pytest.skip("SGLang for the CPU is not installed: run scripts/install-sglang")
    return [*settings, "engine.name=sglang", f"engine.command={quote(str(ROOT / 'scripts' / 'sglang-cpu'))}"]


def servers_of(cluster):
    found = []
    for process in cluster.processes():
        with suppress(psutil.Error):
            if any(word.endswith("keeper.py") for word in process.parent().cmdline()):
                found.append(process)
    return found


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def series(tmp_path, name):
    return [line.get(name) for line in lines(tmp_path / "run" / "metrics.jsonl")]


def assert_on_policy(tmp_path):
    assert min(series(tmp_path, "grad_norm")) > 0
    assert max(series(tmp_path, "logprob_gap")) < 1e-4
    groups = [group for file in sorted((tmp_path / "run" / "rollouts").iterdir()) for group in lines(file)]
    assert [group["group"] for group in groups] == list(range(20))


@pytest.mark.parametrize(
    "gpus", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.long)], ids=["one", "two"]
)
def test_a_sync_run_agrees_with_its_servers(start_cluster, sglang, held_in, tmp_path, gpus):
    """One is on the node that the rank is not on, and the second on the rank's."""
    cluster = start_cluster(gpus, gpus)
    with held_in(2) as is_reached:
        run = cluster.relax("train", *sglang, f"engine.servers={gpus}")
        run.until(is_reached)
        servers = servers_of(cluster)
        assert len(servers) == gpus and len(set(map(cluster.node_of, [*servers, cluster.ranks()[0]]))) == 2
        processes = [each for server in servers for each in (server, *server.children(recursive=True))]
    run.ends_with(0)
    assert_on_policy(tmp_path)
    assert "name: broadcast" in (tmp_path / "run" / "config.yaml").read_text()
    cluster.assert_all_end(processes)


@pytest.mark.slow
def test_an_async_run_agrees_with_its_server_where_the_weights_stood_still(start_cluster, sglang, tmp_path):
    """The gap of a stale reply also holds the weights' drift. With equal rewards in step 3 there is none in step 4."""
    (tmp_path / "flat.py").write_text(
        "def share(response_ids, label):\n    return (label != 3) * sum(token % 2 for token in response_ids)\n"
    )
    own = [f"reward.name={tmp_path}/flat.py:share", "optim.beta1=0", "rollout.staleness=1", "run.steps=4"]
    cluster = start_cluster(2, 1)
    printed = cluster.relax("train", *sglang, *own, "run.ranks=2").ends_with(0)
    assert ": ranks 0-1\n" in printed and ": 1 engine server of 1 GPU\n" in printed
    gaps = series(tmp_path, "logprob_gap")
    assert gaps[0] < 1e-4 and gaps[3] < 1e-4
    assert max(series(tmp_path, "staleness/max")) == 1 and min(series(tmp_path, "grad_norm")[:2]) > 0


@pytest.mark.long
def test_a_pool_grows_loses_a_server_and_shrinks(start_cluster, sglang, held_in, tmp_path):
    cluster, control = start_cluster(1, 2), f"{LOOPBACK}:{free_port(LOOPBACK)}"
    routes = httpx2.Client(base_url=f"http://{control}/rollout", headers={"Authorization": "Bearer k"}, trust_env=False)

    def states():
        return [engine["status"] for engine in routes.get("/engines").json()["models"]["default"]["engines"]]

    with routes, held_in(5) as in_last_step:
        with held_in(4) as in_fourth_step:
            with held_in(2) as is_reached:
                run = cluster.relax("train", *sglang, f"engine.control={control}", SGLANG_ADMIN_API_KEY="k")
                run.until(is_reached)
                (first,) = servers_of(cluster)
                routes.post("/scale_out", json={"num_replicas": 2}).raise_for_status()
                run.until(lambda: states() == ["ACTIVE", "ACTIVE"])
                (added,) = set(servers_of(cluster)) - {first}
                first.kill()
            run.until(lambda: in_fourth_step() and "out of the pool" in run.printed and states() == ["ACTIVE"] * 2)
        routes.post("/scale_in", json={"num_replicas": 1}).raise_for_status()
        run.until(lambda: in_last_step() and states() == ["ACTIVE"])
        cluster.assert_all_end([added])
    assert "Starting the ranks again" not in run.ends_with(0)
    assert_on_policy(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("more", [[], ["engine.colocated=true", "run.ranks=2"]], ids=["apart", "colocated"])
def test_the_servers_end_and_start_again_with_a_killed_first_rank(start_cluster, sglang, held_in, tmp_path, more):
    cluster = start_cluster(*([2, 1] if more else [1, 1]))
    with held_in(3) as is_reached:
        run = cluster.relax("train", *sglang, *more, "checkpoint.every=1")
        run.until(is_reached)
        (server,) = servers_of(cluster)
        assert (cluster.node_of(server) == cluster.node_of(cluster.ranks()[0])) == bool(more)
        processes = [server, *server.children(recursive=True)]
        cluster.ranks()[0].kill()
        cluster.assert_all_end(processes)
    assert "Resuming after step" in run.ends_with(0)
    assert_on_policy(tmp_path)
