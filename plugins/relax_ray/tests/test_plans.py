"""What needs no cluster."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from relax_ray.launcher import Ray

from relax_core import UserError
from relax_core.cli import main
from relax_core.interfaces.launcher import Demand


def plan(nodes, ranks, *demands):
    job = SimpleNamespace(is_check=True, planned_ranks=ranks, demands={demand.key: demand for demand in demands})
    return Ray(nodes=nodes).plan(job)


def test_a_plan_has_a_line_for_each_node():
    assert plan(3, 12, Demand("judge", 1, 2), Demand("engine", 1, 8), Demand("teacher", 3, 4, colocated=True)) == [
        "node 0: ranks 0-7, 2 teacher servers of 4 GPUs among the ranks",
        "node 1: ranks 8-11, 1 teacher server of 4 GPUs among the ranks, 1 judge server of 2 GPUs",
        "node 2: 1 engine server of 8 GPUs",
    ]


@pytest.mark.parametrize(
    ("ranks", "demand", "message"),
    [
        (17, Demand("engine", 1), "run.ranks is 17.* 2 nodes with 8 free GPUs"),
        (9, Demand("engine", 1, 8), "engine: server 0 needs 8 GPUs on one node.* more than 7 free"),
        (1, Demand("engine", 1, 16), "needs 16 GPUs on one node"),
        (6, Demand("judge", 2, 4, colocated=True), "judge: server 1 has no room among the ranks"),
        (1, Demand("engine", 1, devices=(1,)), "Set engine.gpus_each"),
    ],
)
def test_a_plan_says_why_it_does_not_fit(ranks, demand, message):
    with pytest.raises(UserError, match=message):
        plan(2, ranks, demand)


def test_check_plans_for_a_described_cluster(settings, capsys):
    assert main(["check", *settings, "run.ranks=6", "launcher.nodes=2", "launcher.gpus_per_node=4"]) == 0
    assert "node 0: ranks 0-3\nnode 1: ranks 4-5\n" in capsys.readouterr().out


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1"])
def test_no_address_makes_relax_start_a_cluster(monkeypatch, address):
    from relax_ray.cluster import connect

    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was called"))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UserError, match="RAY_ADDRESS must be"):
        connect()


@pytest.mark.parametrize("is_named", [True, False], ids=["by RAY_ADDRESS", "left by a crash"])
def test_a_head_that_is_not_there_is_refused_at_once(monkeypatch, is_named):
    from relax_ray.cluster import connect

    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was called"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address if is_named else "")
        monkeypatch.setattr("ray._private.services.find_gcs_addresses", list)
        monkeypatch.setattr("ray._private.services.find_bootstrap_address", lambda _: address)
        with pytest.raises(UserError, match=f"No Ray head answers at {address}"):
            connect()


def test_only_a_cluster_on_loopback_may_go_without_a_token(monkeypatch):
    from relax_ray.cluster import check_addresses

    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    check_addresses({"127.0.0.1", "127.0.0.2"})
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    check_addresses({"127.0.0.1"})
    with pytest.raises(UserError, match="RAY_AUTH_MODE=token"):
        check_addresses({"127.0.0.1", "127.0.0.2"})


@pytest.mark.parametrize("address", ["::1", "localhost"])
def test_a_node_needs_an_ipv4_address(address):
    from relax_ray.cluster import check_addresses

    with pytest.raises(UserError, match=f"node {address} needs an IPv4 address"):
        check_addresses({address})


def test_an_evaluation_without_servers_needs_no_cluster(monkeypatch, settings):
    monkeypatch.setattr("relax_ray.cluster.connect", lambda: pytest.fail("Ray was called"))
    assert main(["eval", *settings, "run.ranks=16"]) == 0


def test_ray_is_told_not_to_upload_the_working_folder():
    code = (
        "from relax_ray.launcher import Ray; Ray()\n"
        "from ray._private.ray_constants import RAY_ENABLE_UV_RUN_RUNTIME_ENV as uploads; assert not uploads"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env={})
