"""A real Ray cluster on loopback, whose GPUs are pretended: `pretend_cluster.py GPUS GPUS ...`, a number for each node.

It prints its address. Then it obeys the lines of stdin, `add GPUS` and `remove NODE_ID`, and ends when stdin does.
"""

import os
import sys

# Ray's switch for staying on loopback. Without it, Ray finds its address by the route to a public name server.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

from ray._private.accelerators import TPUAcceleratorManager
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Ray asks cloud metadata addresses in two places, even with usage stats off: in its API server, and on finding TPUs.
assert Node.start_api_server and TPUAcceleratorManager.get_current_node_num_accelerators
Node.start_api_server = lambda *_, **__: None
TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 0)

SETTINGS = {
    "worker_niceness": 0,  # Else the ranks starve beside other tests.
    "enable_metrics_collection": False,
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
}


def add(cluster, gpus):
    # Each node has the same names for its GPUs, and they are not their indices.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(4 + number) for number in range(int(gpus)))
    head = {} if cluster.head_node else {"no_monitor": True, "_system_config": SETTINGS}
    node = cluster.add_node(
        node_ip_address="127.0.0.1", num_cpus=0, num_gpus=int(gpus), include_log_monitor=False, **head
    )
    return node.node_id


def remove(cluster, node_id):
    cluster.remove_node(next(node for node in cluster.worker_nodes if node.node_id == node_id))
    return node_id


if __name__ == "__main__":
    cluster = Cluster()
    try:
        for gpus in sys.argv[1:]:
            add(cluster, gpus)
        print(cluster.address, flush=True)
        for command, argument in map(str.split, sys.stdin):
            print({"add": add, "remove": remove}[command](cluster, argument), flush=True)
    finally:
        cluster.shutdown()
