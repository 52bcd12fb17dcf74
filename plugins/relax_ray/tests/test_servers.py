"""Small HTTP servers on a real cluster."""

import http.client
import json
import os
import time
from urllib.parse import urlsplit

import psutil
import pytest
from relax_ray.briefing import Briefing

from relax_core.placement import Seat

pytestmark = pytest.mark.slow


class Owner:
    def __init__(self, cluster, *demands, trainers=(), wait=1, **variables):
        told = Briefing("127.0.0.1", list(trainers)).as_environment()
        self.script = cluster.script("owner.py", wait, *map(json.dumps, demands), **told, **variables)
        self.plan = json.loads(self.script.greeting)

    def ask(self, *words):
        return json.loads(self.script.ask(*words))

    def start(self, key, index):
        """The process that answers at the server's URL."""
        answer = self.ask("start", key, index)
        assert "url" in answer, answer
        for _ in range(300):
            try:
                connection = http.client.HTTPConnection(urlsplit(answer["url"]).netloc)
                connection.request("GET", "/")
                return psutil.Process(int(connection.getresponse().read()))
            except ConnectionError:
                time.sleep(0.1)
        pytest.fail(self.ask("look", key, index)["log"])


def devices(cluster, process):
    return {(cluster.node_of(process), gpu) for gpu in process.environ()["CUDA_VISIBLE_DEVICES"].split(",")}


def family(process):
    return [process, *process.children()]


def test_pools_fail_scale_and_end_with_their_owner(start_cluster):
    cluster = start_cluster(8, 8)
    demands = [{"key": "judge", "servers": 1, "gpus_each": 2}, {"key": "engine", "servers": 1, "gpus_each": 8}]
    variables = {"RANK": "0", "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHINDUCTOR_CACHE_DIR": "/kept"}
    owner = Owner(cluster, *demands, wait=5, OMP_NUM_THREADS="3", GLOO_SOCKET_IFNAME="chosen", **variables)
    judge, engine = owner.start("judge", 0), owner.start("engine", 0)
    judge_devices = devices(cluster, judge)
    assert (len(judge_devices), len(devices(cluster, engine))) == (2, 8)
    assert cluster.node_of(judge) != cluster.node_of(engine)
    assert any(cluster.node_of(engine)[:8] in line and "1 engine server of 8 GPUs" in line for line in owner.plan)
    assert judge.environ().keys() & variables.keys() == {"TORCHINDUCTOR_CACHE_DIR"}
    told = {"OMP_NUM_THREADS": "3", "GLOO_SOCKET_IFNAME": "chosen", "NCCL_SOCKET_IFNAME": "=lo"}
    assert told.items() <= judge.environ().items()
    assert judge.cwd() == os.getcwd()

    listening = {
        socket.laddr.ip.removeprefix("::ffff:")
        for process in [*cluster.processes(), owner.script.process]
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    }
    assert listening <= {"127.0.0.1", "::1"}

    # A server that fails comes back on its own GPUs, even if the pool has grown meanwhile.
    assert not owner.ask("look", "judge", 0)["ended"]
    failed = family(judge)
    judge.kill()
    cluster.assert_all_end(failed)
    assert (seen := owner.ask("look", "judge", 0))["ended"] and "listening" in seen["log"]
    owner.ask("stop", "judge", 0)
    added = owner.start("judge", 1)
    assert len(devices(cluster, added) - judge_devices - devices(cluster, engine)) == 2
    judge = owner.start("judge", 0)
    assert devices(cluster, judge) == judge_devices

    assert "no node had 8 free GPUs" in owner.ask("start", "engine", 1)["error"]
    removed = family(added)
    owner.ask("stop", "judge", 1)
    cluster.assert_all_end(removed)
    # Another run finds the six GPUs that scaling in has left.
    Owner(cluster, {"key": "engine", "servers": 1, "gpus_each": 6}, wait=30).script.close()

    everything = [*family(judge), *family(engine)]
    assert os.path.isdir(folder_with_key := engine.environ()["FOLDER"])
    owner.script.process.kill()
    cluster.assert_all_end(everything)
    assert not os.path.exists(folder_with_key)
    assert len(Owner(cluster, {"key": "engine", "servers": 2, "gpus_each": 8}, wait=30).plan) == 2


def test_a_server_moves_when_its_node_is_lost_and_a_colocated_one_gets_the_ranks_gpus(start_cluster):
    cluster = start_cluster(0, 2)
    doomed_owner = Owner(cluster, {"key": "engine", "servers": 1, "gpus_each": 2}, wait=60)
    lost = doomed_owner.start("engine", 0)
    orphans, spare = family(lost), cluster.nodes.ask("add", 4)
    cluster.nodes.ask("remove", cluster.node_of(lost))
    cluster.assert_all_end(orphans)
    assert doomed_owner.ask("look", "engine", 0)["ended"]
    doomed_owner.ask("stop", "engine", 0)
    assert cluster.node_of(doomed_owner.start("engine", 0)) == spare

    ranks = Seat(f"127.0.0.1 ({spare[:8]})", ("7", "6"))
    owner = Owner(cluster, {"key": "engine", "servers": 1, "colocated": True}, trainers=[ranks])
    assert [devices(cluster, owner.start("engine", index)) for index in (0, 1)] == [{(spare, "7")}, {(spare, "6")}]
    assert "no room among the ranks" in owner.ask("start", "engine", 2)["error"]
