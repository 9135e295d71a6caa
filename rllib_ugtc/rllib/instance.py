"""The Ray instance: none for one process, a private one for one machine, or the user's own."""

import logging
import math
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private import ray_constants, services
from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray.job_config import JobConfig
from ray.rllib.env import env_runner_group
from ray.tune.registry import _global_registry

from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.cluster.resources import Bundles, check_supply
from rllib_ugtc.runs import signals
from rllib_ugtc.runs.overrides import attributes, environment

# A private instance declares up to this many CPUs for each real one, so that actors take turns
# where they would otherwise wait for ever.
OVERSUBSCRIPTION = 4

_REAPER = """
import contextlib, psutil, sys
with contextlib.suppress(psutil.Error):
    agents = psutil.Process(int(sys.argv[1])).children()
    sys.stdin.read()
    for agent in filter(psutil.Process.is_running, agents):
        agent.kill()
"""


def no_config_upload() -> AbstractContextManager[Any]:
    """Keep EnvRunnerGroup from putting its config in the object store, which would start Ray
    even when no runner is remote."""
    stand_in = SimpleNamespace(**vars(ray) | {"put": lambda value: value})
    return attributes(env_runner_group, ray=stand_in)


@contextmanager
def no_address_lookup() -> Iterator[None]:
    """Without an instance, Trainable finds its address by way of a public DNS server's."""
    lookup = ray.util.get_node_ip_address
    with attributes(
        ray.util, get_node_ip_address=lambda: lookup() if ray.is_initialized() else "127.0.0.1"
    ):
        yield


def connect(bundles: Bundles = (), cpus: float = 0) -> bool:
    """Have an instance that can supply `bundles`. Returns whether the caller must shut it down.

    That is the running one, or the cluster that RAY_ADDRESS names (as it does in a job), or else a
    new private one, with at least `cpus` as far as `OVERSUBSCRIPTION` allows.
    """
    fresh = not ray.is_initialized()
    address = os.environ.get("RAY_ADDRESS") or "local"
    if fresh and address != "local":
        _check_reachable(address)
        AuthenticationTokenLoader.instance().reset_cache()  # of an earlier private instance
        _init()
    elif fresh:
        start_private(max(cpus, sum(bundle.get("CPU", 0) for bundle in bundles)))
    try:
        check_supply(bundles)
    except InputError:
        if fresh:
            shut_down()
        raise
    return fresh


def start_private(cpus: float = 0, **options: Any) -> None:
    """Start an instance that listens on loopback only, contacts nothing and writes only to Ray's
    temporary folder. `options` go to `ray.init`."""
    cores = get_num_cpus(override_docker_cpu_warning=True)
    defaults = {
        "address": "local",
        "num_cpus": max(cores, math.ceil(min(cpus, OVERSUBSCRIPTION * cores))),
        "include_dashboard": False,
        # Workers import users' envs from wherever this process can. Each entry is put in front.
        "job_config": JobConfig(
            _py_driver_sys_path=[str(Path(p).absolute()) for p in sys.path[::-1]]
        ),
        "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    }
    # A program that handles SIGTERM means to save first, and needs Ray to live until it has.
    shielded = _own_handler() is not None
    with (
        private_settings(),
        signals.blocked(signals.TERMINATING if shielded else ()),
        attributes(Node, start_monitor=lambda _: None),  # one machine cannot scale
        # It prints a paragraph about each dead worker; whoever called the worker says it in a line.
        attributes(ray._private.worker, listen_error_messages=lambda *_: None),
    ):
        _init(**defaults | options)
        start_reaper(node := ray._private.worker._global_node)
    if shielded:  # or Ray's shutdown would wait a second for each to obey its SIGTERM
        for process in (info.process for infos in node.all_processes.values() for info in infos):
            process.terminate = process.stdin.close if process.stdin else process.kill


def start_reaper(node: Node) -> None:
    """End the node's agents if this process is killed. The kernel ends their raylet and the GCS,
    and they would spend a minute or more trying to tell the one about the other."""
    processes, kind = node.all_processes, ray_constants.PROCESS_TYPE_REAPER
    if kind not in processes:  # as it is where the kernel does not help
        raylet = processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid
        command = [sys.executable, "-P", "-c", _REAPER, str(raylet)]
        processes[kind] = [
            services.start_ray_process(command, kind, fate_share=False, pipe_stdin=True)
        ]


@contextmanager
def private_settings() -> Iterator[None]:
    """Within the block, nodes start as `start_private` describes, whatever the environment says."""
    start_api_server = services.start_api_server

    # The API server asks the cloud metadata addresses who it runs on, even with statistics off,
    # unless its HOME has a bootstrap file. Without a dashboard, that is all it would do.
    def start_without_probe(include_dashboard: bool | None, *args: Any, **kwargs: Any) -> Any:
        if not include_dashboard:
            return None, None
        Path(get_default_ray_temp_dir()).mkdir(parents=True, exist_ok=True)
        home = tempfile.mkdtemp(prefix="home_", dir=get_default_ray_temp_dir())  # read later on
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
            return start_api_server(include_dashboard, *args, **kwargs)

    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off:",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),  # no ~/.ray
    }
    with (
        environment(**variables),
        attributes(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        attributes(services, start_api_server=start_without_probe),
        # On a machine with TPUs, Ray would ask the metadata server about those as well.
        attributes(
            ray._private.accelerators.TPUAcceleratorManager,
            get_current_node_num_accelerators=staticmethod(lambda: 0),
        ),
    ):
        AuthenticationTokenLoader.instance().reset_cache()  # the nodes read the variable
        yield


def node_interface() -> str | None:
    """The network interface at which Ray reaches this node."""
    address = ray.util.get_node_ip_address()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)


def _check_reachable(address: str) -> None:
    """Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if port.isdigit() and "://" not in host:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise InputError(
                f"no cluster answers at RAY_ADDRESS={address} ({error}); start it, or unset the "
                "variable to use this machine"
            ) from None


def _own_handler() -> Any:
    """The program's handler of SIGTERM, if it has one. An earlier `ray.init` leaves Ray's."""
    handler = signal.getsignal(signal.SIGTERM)
    is_rays = getattr(handler, "__module__", "").startswith("ray.")
    return handler if callable(handler) and not is_rays else None


def _init(**options: Any) -> None:
    handler = _own_handler()
    ray.init(**{"logging_level": logging.ERROR} | options)
    if handler and handler is not signal.getsignal(signal.SIGTERM):
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits at once, with nothing saved


def shut_down() -> None:
    """Starting Ray moved what `register_env` had been given into the instance; take it back."""
    registry = _global_registry
    kept = {key: registry.get(*key) for key in registry._registered if registry.contains(*key)}
    ray.shutdown()
    for key, value in kept.items():
        registry.register(*key, value)
