"""What a machine or a cluster has to give, and whether that is enough."""

import os
import sys
from collections.abc import Mapping, Sequence

import ray
from ray._private.utils import get_num_cpus

from rllib_ugtc.errors import InputError

Bundles = Sequence[Mapping[str, float]]


def own_cores() -> int:
    """How many cores this process may fill. Under Ray, all others belong to other actors."""
    if ray.is_initialized():
        return 1
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    return max(min(len(allowed), int(get_num_cpus(override_docker_cpu_warning=True))), 1)


def check_supply(bundles: Bundles) -> None:
    """Refuse what a cluster of fixed size can never supply; Ray would wait for it for ever."""
    if lack := shortage(bundles):
        raise InputError(
            f"{lack}; lower num_env_runners, num_learners or what each reserves (such as "
            "num_gpus_per_learner), or add nodes"
        )


def shortage(bundles: Bundles) -> str | None:
    alive = [node for node in ray.nodes() if node["Alive"]]
    # The cluster launcher and KubeRay label their nodes so, and either may yet add more.
    if any("ray.io/node-group" in node["Labels"] for node in alive):
        return None
    nodes = [node["Resources"] for node in alive]
    bundles = [{name: amount for name, amount in bundle.items() if amount} for bundle in bundles]
    for resource in sorted({name for bundle in bundles for name in bundle}):
        amount = sum(bundle.get(resource, 0) for bundle in bundles)
        if amount > (total := sum(node.get(resource, 0) for node in nodes)) + 1e-9:
            return f"one run needs {amount:g} {resource}, and Ray has {total:g}"
    for bundle in sorted(bundles, key=lambda b: (-len(b), -sum(b.values()))):
        fitting = [n for n in nodes if all(n.get(r, 0) + 1e-9 >= a for r, a in bundle.items())]
        if not fitting:
            return f"no node has room for a process that needs {bundle}"
        for resource, amount in bundle.items():
            fitting[0][resource] -= amount
    return None
