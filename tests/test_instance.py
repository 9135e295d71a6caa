"""The private Ray instance, and what Algorithms ask of any instance."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import psutil
import pytest
import ray
from ray._private import ray_constants, services
from ray.tune import register_env

from rllib_ugtc import UGTCConfig
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib import instance
from rllib_ugtc.rllib.cluster.resources import check_supply
from rllib_ugtc.rllib.cluster.session import RaySession

ENV = """
import os, pathlib
from gymnasium.envs.classic_control import CartPoleEnv

class Homely(CartPoleEnv):
    def reset(self, **options):
        pathlib.Path("home_seen").write_text(os.environ["HOME"])
        return super().reset(**options)
"""
DRIVER = """
import sys
import ray
sys.path.append("envs")
from homely import Homely
from rllib_ugtc import UGTCConfig

config = UGTCConfig("ppo").environment(Homely).env_runners(num_env_runners=1)
algorithm = config.training(num_learners=2, rollout_fragment_length=8, num_epochs=1).build_algo()
algorithm.train()
print(ray.util.get_node_ip_address(), flush=True)
sys.stdin.read()
"""
BOOTSTRAP = "ray_bootstrap_config.yaml"


def tiny(**settings):
    given = {"env": "CartPole-v1", "rollout_fragment_length": 8, "num_epochs": 1} | settings
    return UGTCConfig("ppo").update_from_dict(given)


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    """What was seen of a user's script, with none of Ray's variables set, up to its kill -9."""
    folder, home = tmp_path_factory.mktemp("script"), tmp_path_factory.mktemp("home")
    (folder / "envs").mkdir()
    (folder / "envs" / "homely.py").write_text(ENV)
    # Should an API server ever start, this keeps it from the metadata addresses.
    (home / BOOTSTRAP).write_text("provider: {type: local}\n")
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,  # a socket's path has 107 bytes
        (folder / "stderr").open("w") as stderr,
        subprocess.Popen(
            [sys.executable, "-c", DRIVER],
            cwd=folder,
            env=plain | {"HOME": str(home), "RAY_TMPDIR": short},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as driver,
    ):
        try:
            first_line = driver.stdout.readline()
            assert first_line, (folder / "stderr").read_text()
            family = psutil.Process(driver.pid).children(recursive=True)
            commands = [" ".join(process.cmdline()) for process in family]
            everyone = [psutil.Process(driver.pid), *family]
            sockets = [s for process in everyone for s in process.net_connections("inet")]
        finally:
            driver.kill()
        _, left = psutil.wait_procs(family, timeout=30)
        survivors = [p for p in left if p.status() != psutil.STATUS_ZOMBIE]
        names = [process.cmdline() for process in survivors]
        for process in survivors:
            process.kill()
        stdout = first_line + driver.stdout.read()
    return SimpleNamespace(
        folder=folder, home=home, stdout=stdout, commands=commands, sockets=sockets, survivors=names
    )


def test_every_socket_is_on_loopback(killed_run):
    assert sum(s.status == psutil.CONN_LISTEN for s in killed_run.sockets) >= 6
    for ip in {end.ip for s in killed_run.sockets for end in (s.laddr, s.raddr) if end}:
        assert ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


def test_the_process_that_would_probe_is_not_started(killed_run):
    assert any("raylet" in command for command in killed_run.commands)
    assert not any("dashboard/dashboard.py" in command for command in killed_run.commands)


def test_nothing_is_printed(killed_run):
    assert killed_run.stdout == "127.0.0.1\n"
    assert (killed_run.folder / "stderr").read_text() == ""


def test_envs_see_the_real_home_and_nothing_is_left_in_it(killed_run):
    assert (killed_run.folder / "home_seen").read_text() == str(killed_run.home)
    assert [path.name for path in killed_run.home.iterdir()] == [BOOTSTRAP]


def test_no_process_outlives_a_killed_driver(killed_run):
    assert killed_run.survivors == []


def test_a_dashboard_gets_a_home_with_the_file_that_stops_the_probe(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "start_api_server", lambda *_: dict(os.environ))
    before = dict(os.environ)
    with instance.private_settings():
        assert not ray_constants.ENABLE_RAY_CLUSTER  # which keeps every node on loopback
        assert services.start_api_server(False) == (None, None)
        seen = services.start_api_server(True)
        assert os.environ["HOME"] == before["HOME"]
    assert Path(seen["HOME"]).is_relative_to(tmp_path)
    assert Path(seen["HOME"], BOOTSTRAP).is_file()
    assert (seen["RAY_USAGE_STATS_ENABLED"], seen["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "off:")
    assert seen[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
    assert dict(os.environ) == before


def test_algorithms_share_the_instance_until_the_last_one_stops():
    register_env("pole", lambda _: gym.make("CartPole-v1"))
    first = tiny(env="pole", num_env_runners=1).build_algo()
    try:
        second = tiny(num_learners=1).build_algo()
    finally:
        first.stop()
    try:
        assert second.train()["training_iteration"] == 1
    finally:
        second.stop()
    assert not ray.is_initialized()
    tiny(env="pole").build_algo().stop()  # still registered


def test_the_users_instance_and_signal_handler_are_left_alone():
    def handler(*_):
        pass

    before = signal.signal(signal.SIGTERM, handler)
    try:
        instance.start_private(num_cpus=2, num_gpus=0)
        assert signal.getsignal(signal.SIGTERM) is handler
        RaySession({"CPU": 1}, [{"CPU": 1}]).close()
        with pytest.raises(InputError, match="needs 1 GPU, and Ray has 0; lower"):
            tiny(num_learners=1, num_gpus_per_learner=1).build_algo()
        with pytest.raises(InputError, match="needs 3 CPU, and Ray has 2; lower"):
            tiny(num_env_runners=3).build_algo()
        assert ray.is_initialized()
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, before)


def test_a_refusal_leaves_no_instance():
    with pytest.raises(InputError, match="needs 5000 CPU"):
        tiny(num_env_runners=5000).build_algo()
    assert not ray.is_initialized()


def test_an_address_where_no_cluster_listens_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="no cluster answers at RAY_ADDRESS"):
            instance.connect()


def node(alive=True, labels=(), **resources):
    return {"Alive": alive, "Labels": dict(labels), "Resources": resources}


@pytest.mark.parametrize(
    ("nodes", "bundles", "complaint"),
    [
        (
            [node(CPU=2), node(CPU=1, GPU=1)],
            [{"CPU": 1, "GPU": 0}] * 2 + [{"CPU": 1, "GPU": 1}],
            "",
        ),
        ([node(CPU=1, GPU=1), node(CPU=1)], [{"CPU": 1, "GPU": 0}, {"CPU": 1, "GPU": 1}], ""),
        ([node(CPU=1)], [{"CPU": 0.1}] * 10, ""),
        ([node(CPU=2), node(CPU=2)], [{"CPU": 3}], "no node has room"),
        ([node(CPU=1), node(alive=False, CPU=8)], [{"CPU": 2}], "needs 2 CPU, and Ray has 1"),
        ([node(CPU=4)], [{"CPU": 1, "licence": 1}], "needs 1 licence, and Ray has 0"),
        ([node(labels={"ray.io/node-group": "head"})], [{"GPU": 8}], ""),
    ],
)
def test_supply(monkeypatch, nodes, bundles, complaint):
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    if complaint:
        with pytest.raises(InputError, match=complaint):
            check_supply(bundles)
    else:
        check_supply(bundles)
