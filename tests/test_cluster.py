"""A head and a worker node on this machine, as cluster/local.py starts them."""

import ipaddress
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import ray
import yaml

from rllib_ugtc import UGTCConfig, load_agent
from rllib_ugtc.rllib import instance

CLUSTER = Path(__file__).parents[1] / "cluster"
local = SimpleNamespace(**runpy.run_path(str(CLUSTER / "local.py")))

ENVS = """
import os, pathlib, ray
from gymnasium.envs.classic_control import CartPoleEnv

class Witness(CartPoleEnv):
    def __init__(self, config):
        super().__init__()
        if config.worker_index:
            node = ray.get_runtime_context().get_node_id()
            pathlib.Path(config["notes"], node).write_text(os.environ["HOME"])

class Broken(CartPoleEnv):
    def step(self, action):
        raise ZeroDivisionError("the cart fell off")
"""
TINY = {"num_envs_per_env_runner": 2, "rollout_fragment_length": 16, "evaluation_duration": 2}


@pytest.fixture(scope="module")
def cluster():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,  # a socket's path has 107 bytes
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", short)
        patch.setenv("RAY_health_check_period_ms", "300")  # a lost node is missed sooner
        patch.setenv("RAY_health_check_initial_delay_ms", "0")
        with local.local_cluster(head_cpus=1, worker_cpus=2) as cluster:
            yield cluster


@pytest.fixture
def driver(cluster):
    instance.connect()
    yield
    ray.shutdown()


def submit(folder, **sweep):
    """Submit from a folder of its own, so that the nodes have the envs only from the job."""
    (folder / "job").mkdir()
    (folder / "job" / "my_envs.py").write_text(ENVS)
    (folder / "job" / "sweep.yaml").write_text(yaml.safe_dump({"steps": 128} | sweep))
    programs = Path(sys.executable).parent
    return subprocess.run(
        [
            *(programs / "ray", "job", "submit", "--runtime-env", CLUSTER / "runtime_env.yaml"),
            *("--", programs / "ugtc", "sweep", "sweep.yaml", "--out", folder / "out"),
        ],
        cwd=folder / "job",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def test_the_cluster_keeps_to_this_machine(cluster):
    server = psutil.Process(cluster.head_node.all_processes["dashboard"][0].process.pid)
    home = Path(server.environ()["HOME"])
    assert home != Path.home() and (home / "ray_bootstrap_config.yaml").is_file()
    sockets = [s for p in psutil.Process().children(recursive=True) for s in connections(p)]
    assert len(sockets) > 10
    for socket in sockets:
        assert ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:")).is_loopback


def connections(process):
    try:
        return process.net_connections("inet")
    except psutil.NoSuchProcess:
        return []


def test_a_submitted_sweep_samples_on_the_worker_and_is_reported(cluster, tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    settings = TINY | {"num_env_runners": 2, "env_config": {"notes": str(notes)}}
    job = submit(
        tmp_path, methods=["ppo", "ugtc-ppo"], envs=["my_envs:Witness"], seeds=1, settings=settings
    )
    assert job.returncode == 0, job.stdout
    (worker,) = cluster.worker_nodes
    assert (notes / worker.node_id).read_text() == os.environ["HOME"]
    runs = [summary.parent for summary in (tmp_path / "out").rglob("summary.json")]
    summaries = [json.loads((run / "summary.json").read_text()) for run in runs]
    assert {(s["method"], s["env_steps"]) for s in summaries} == {("ppo", 128), ("ugtc-ppo", 128)}
    for run in runs:
        assert list(run.rglob("events.out.tfevents.*")) and list((run / "checkpoints").iterdir())
    assert "ugtc-ppo" in (tmp_path / "out" / "report.html").read_text()


def test_a_failing_trial_fails_the_job(cluster, tmp_path):
    job = submit(
        tmp_path, methods=["ppo"], envs=["CartPole-v1", "my_envs:Broken"], seeds=1, settings=TINY
    )
    assert job.returncode == 1
    assert "the cart fell off" in job.stdout
    assert len(list((tmp_path / "out").rglob("summary.json"))) == 1


def test_learners_outlive_a_lost_node_while_there_is_room(cluster, driver, tmp_path, caplog):
    spots = [local.add_worker(cluster, resources={"spot": 1}) for _ in range(3)]
    nodes = {node.node_id: node for node in spots}
    config = UGTCConfig("ugtc-ppo").environment("CartPole-v1").update_from_dict(TINY)
    alone = config.copy().build_algo()
    config.learners(num_learners=2, custom_resources_per_learner={"spot": 1})
    parallel = config.update_from_dict({"run_dir": tmp_path / "run"}).build_algo()

    def lose_a_node():
        where = parallel.learner_group.foreach_learner(
            lambda _: ray.get_runtime_context().get_node_id()
        )
        _, second = {result.get() for result in where}
        cluster.remove_node(nodes[second], allow_graceful=False)

    try:
        parallel.train()
        lose_a_node()
        parallel.train()
        assert "restarting the learners" in caplog.text
        alone.train(), alone.train()
        weights = parallel.get_module().get_state()
        for name, expected in alone.get_module().get_state().items():
            np.testing.assert_allclose(weights[name], expected, 1e-3, 1e-4, err_msg=name)

        parallel.recorder.save(parallel.progress)
        lose_a_node()
        with pytest.raises(RuntimeError, match="a node was lost: one run needs 2 spot"):
            parallel.train()
    finally:
        parallel.stop(), alone.stop()
    observation = np.full(4, 0.1, np.float32)
    saved = load_agent(tmp_path / "run").value(observation)
    assert saved == pytest.approx(parallel.get_module().agent.value(observation))
