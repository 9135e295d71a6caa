"""Run a command beside a two-node Ray cluster on this machine, to rehearse a job.

    python cluster/local.py -- ray job submit --runtime-env cluster/runtime_env.yaml -- \\
        ugtc sweep tune_configs/smoke.yaml --out "$PWD/sweeps/smoke"

With no command it opens a shell. The cluster listens on loopback only, contacts nothing, and ends
with the command, whose exit status is this script's.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private.node import Node
from ray._private.utils import get_dashboard_dependency_error
from ray.cluster_utils import Cluster

from rllib_ugtc.rllib import instance


@contextmanager
def local_cluster(head_cpus: int, worker_cpus: int) -> Iterator[Cluster]:
    """Within the block, the environment points Ray and its commands at a head and a worker."""
    with instance.private_settings():
        cluster = Cluster()
        try:
            head = cluster.add_node(
                num_cpus=head_cpus, include_dashboard=True, dashboard_agent_listen_port=0
            )
            instance.start_reaper(head)
            add_worker(cluster, num_cpus=worker_cpus)
            os.environ["RAY_ADDRESS"] = cluster.address
            os.environ["RAY_API_SERVER_ADDRESS"] = f"http://{cluster.webui_url}"
            yield cluster
        finally:
            cluster.shutdown()


def add_worker(cluster: Cluster, **options: Any) -> Node:
    # A node that shared the head's folder would delete the job's working dir under its driver.
    folder = tempfile.mkdtemp(prefix="", dir=cluster.head_node.temp_dir)
    node = cluster.add_node(temp_dir=folder, **options)
    instance.start_reaper(node)
    return node


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--head-cpus", type=int, default=1)
    parser.add_argument("--worker-cpus", type=int, default=max((os.cpu_count() or 1) - 1, 2))
    parser.add_argument("command", nargs="*", default=[os.environ.get("SHELL", "sh")])
    arguments = parser.parse_args()
    if get_dashboard_dependency_error():
        parser.error("jobs need Ray's dashboard: pip install 'rllib-ugtc[cluster]'")
    with local_cluster(arguments.head_cpus, arguments.worker_cpus):
        print(f"Ray is at {os.environ['RAY_API_SERVER_ADDRESS']}", file=sys.stderr)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
        try:
            return subprocess.call(arguments.command)
        except FileNotFoundError:
            parser.error(f"there is no command {arguments.command[0]!r}")


if __name__ == "__main__":
    sys.exit(main())
