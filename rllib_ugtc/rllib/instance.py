"""The Ray instance: none for one process, a private one for one machine, or the user's own."""

import logging
import math
import os
import secrets
import site
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import psutil
import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private import ray_constants, services
from ray._private.utils import get_num_cpus
from ray.exceptions import ActorDiedError, RayTaskError
from ray.rllib.env import env_runner_group

from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.schema import Settings

Bundles = Sequence[Mapping[str, float]]

# A private instance declares up to this many CPUs for each real one, so that actors take turns
# where they would otherwise wait for ever.
OVERSUBSCRIPTION = 4
LEAST_PATIENCE = 120.0


def no_config_upload() -> AbstractContextManager[Any]:
    """Keep EnvRunnerGroup from putting its config in the object store.

    That starts Ray even when no runner is remote, and ties a runner's restart to the object.
    """
    stand_in = SimpleNamespace(**vars(ray) | {"put": lambda value: value})
    return mock.patch.object(env_runner_group, "ray", stand_in)


@contextmanager
def no_address_lookup() -> Iterator[None]:
    """Without an instance, Trainable finds its address by way of a public DNS server's."""
    lookup = ray.util.get_node_ip_address
    with mock.patch.object(
        ray.util, "get_node_ip_address", lambda: lookup() if ray.is_initialized() else "127.0.0.1"
    ):
        yield


def connect(bundles: Bundles = (), cpus: float = 0) -> bool:
    """Have an instance that can supply `bundles`. Returns whether the caller must shut it down.

    That is the running one, or the cluster that RAY_ADDRESS names (as it does in a job), or else a
    new private one.
    """
    fresh = not ray.is_initialized()
    if fresh and os.environ.get("RAY_ADDRESS", "local") != "local":
        ray.init(logging_level=logging.ERROR)
    elif fresh:
        start_private(max(cpus, sum(bundle.get("CPU", 0) for bundle in bundles)))
    try:
        check_supply(bundles)
    except InputError:
        if fresh:
            ray.shutdown()
        raise
    return fresh


class Lease:
    """One Algorithm's hold on the instance. The last to let go of a private one shuts it down."""

    _held: ClassVar[list["Lease"]] = []

    def __init__(self, own: Mapping[str, float], actors: Bundles) -> None:
        self.actors = actors
        self.first_bundle = int(any(own.values()))  # Tune leaves out an empty one for the trial
        others = [lease for lease in self._held if lease.alive]
        wanted = [bundle for lease in [*others, self] for bundle in lease.actors]
        # Room for Algorithms yet to come: an instance cannot grow.
        started = connect(wanted, cpus=math.inf)
        self._owner: bool = started or any(lease._owner for lease in others)
        self._worker = _identity()
        self._held.append(self)

    @property
    def alive(self) -> bool:
        """False once the instance has been shut down, even if another has been started since."""
        return _identity() == self._worker

    def close(self) -> None:
        self._held.remove(self)
        if self._owner and self.alive and not any(lease.alive for lease in self._held):
            ray.shutdown()

    def actor_options(self, index: int) -> dict[str, Any]:
        """Ray's options for the actor of that bundle; in a Tune trial, its place as well."""
        resources = dict(self.actors[index])
        placed = ray.util.get_current_placement_group() is not None
        return {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "resources": resources,
            "placement_group_bundle_index": self.first_bundle + index if placed else -1,
        }

    def await_start(self, calls: list[Any], who: str, settings: Settings) -> list[Any]:
        """The results of new actors' first calls. Ray would wait for ever for a lost node."""
        deadline, waiting = time.monotonic() + patience(settings), calls
        while waiting:
            ready, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=2)
            for call in ready:
                fetch(call)
            if waiting and (lack := _shortage(self.actors)):
                raise RuntimeError(f"{who} cannot start, for a node was lost: {lack}")
            if waiting and time.monotonic() > deadline:
                raise RuntimeError(
                    f"{who} did not start within {patience(settings):g} s: the cluster is busy or "
                    "still growing, or a constructor hangs; to wait longer, raise sample_timeout_s"
                )
        return ray.get(calls)


def patience(settings: Settings) -> float:
    """Seconds that an actor may take to start, or a learner may wait for the others."""
    return max(settings.sample_timeout_s, LEAST_PATIENCE)


def fetch(call: Any) -> Any:
    """`ray.get`, but an actor's exception arrives as itself, with its traceback as the cause."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise error.cause from error
    except ActorDiedError as error:
        if error.actor_init_failed:
            raise error.args[0].cause from error
        raise


def node_interface() -> str | None:
    """The network interface at which Ray reaches this node."""
    address = ray.util.get_node_ip_address()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)


def _identity() -> str | None:
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def start_private(cpus: float = 0, **options: Any) -> None:
    """Start an instance that listens on loopback only, contacts nothing and writes only to Ray's
    temporary folder. `options` go to `ray.init`."""
    cores = get_num_cpus(override_docker_cpu_warning=True)
    with private_settings():
        ray.init(
            **{
                "address": "local",
                "num_cpus": max(cores, math.ceil(min(cpus, OVERSUBSCRIPTION * cores))),
                "include_dashboard": False,
                "logging_level": logging.ERROR,
                "_system_config": {"enable_worker_prestart": False},
            }
            | options
        )


@contextmanager
def private_settings() -> Iterator[None]:
    """Within the block, a head node starts as `start_private` describes."""
    # Ray's API server asks the cloud metadata addresses who it runs on, even with statistics and
    # the dashboard off, unless it finds this file in its HOME. That process alone gets a HOME of
    # its own, which is never removed: it may look at any time.
    Path(get_default_ray_temp_dir()).mkdir(parents=True, exist_ok=True)
    home = tempfile.mkdtemp(prefix="home_", dir=get_default_ray_temp_dir())
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    start_api_server = services.start_api_server

    def start_away_from_home(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
            return start_api_server(*args, **kwargs)

    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes ~/.ray
    environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off:",
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple(
            ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
        ),
        mock.patch.object(services, "start_api_server", start_away_from_home),
    ):
        yield


def check_supply(bundles: Bundles) -> None:
    """Refuse what a cluster of fixed size can never supply; Ray would wait for it for ever."""
    if lack := _shortage(bundles):
        mend = "lower num_env_runners, num_learners or what each reserves, or add nodes"
        raise InputError(f"{lack}; {mend}")


def _shortage(bundles: Bundles) -> str | None:
    if not bundles or _autoscales():
        return None
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    wanted: Counter[str] = Counter()
    for bundle in bundles:
        wanted.update(bundle)
    for resource, amount in wanted.items():
        if amount > (total := sum(node.get(resource, 0) for node in nodes)) + 1e-9:
            return f"one run needs {amount:g} {resource}, and Ray has {total:g}"
    for bundle in sorted(bundles, key=lambda b: (-len(b), -sum(b.values()))):
        fitting = [n for n in nodes if all(n.get(r, 0) + 1e-9 >= a for r, a in bundle.items())]
        if not fitting:
            return f"no node has room for a process that needs {dict(bundle)}"
        for resource, amount in bundle.items():
            fitting[0][resource] = fitting[0].get(resource, 0) - amount
    return None


def _autoscales() -> bool:
    """Whether an autoscaler may yet add nodes: KubeRay's, or the cluster launcher's."""
    if ray._private.state.state.get_cluster_config() is not None:
        groups = ray._private.state.state.get_cluster_config().node_group_configs
        return any(group.max_count > group.min_count or group.max_count < 0 for group in groups)
    return False
