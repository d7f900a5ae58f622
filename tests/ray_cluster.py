"""A local Ray cluster that calls nowhere. As a program, it keeps one until its stdin closes."""

import os
import subprocess
import sys
from pathlib import Path

from isolation import beside, isolated

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, and no look-up of its own address
    "RES_OPTIONS": "attempts:0",  # nor of the nodes' names
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_worker_prestart": "0",
    "RAY_health_check_period_ms": "1000",
}


class Cluster:
    """The head and one more node, with a CPU each. Their addresses differ, as two hosts' would."""

    def __init__(self, folder):
        self.home = Path(folder, "home")
        self.home.mkdir()
        # Without this file, the head asks the clouds' metadata servers, even with statistics off.
        (self.home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        self.variables = os.environ | VARIABLES | {"HOME": str(self.home), "RAY_TMPDIR": folder}
        self.process = subprocess.Popen(
            isolated([sys.executable, __file__]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.variables | {"GLOO_SOCKET_IFNAME": "lo"},
            text=True,
        )
        self.address = self.process.stdout.readline().strip()
        assert self.address

    def replace_node(self, gpus=0):
        """Kills the second node, and starts another."""
        print(gpus, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()

    def start(self, command, **variables):
        return subprocess.Popen(
            beside(self.process.pid, command),
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self.process.communicate()


def _keep():
    import ray.cluster_utils

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    cluster = ray.cluster_utils.Cluster(enable_token_auth=False)
    cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
    node = cluster.add_node(node_ip_address="127.0.0.2")
    print(cluster.address, file=answers)
    for gpus in sys.stdin:
        cluster.remove_node(node, allow_graceful=False)
        node = cluster.add_node(node_ip_address="127.0.0.2", num_gpus=int(gpus))
        print("done", file=answers)
    cluster.shutdown()


if __name__ == "__main__":
    _keep()
