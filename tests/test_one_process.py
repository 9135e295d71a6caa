"""A default run, in a fresh interpreter with an empty home folder: it keeps to itself."""

import json
import os
import re
from types import SimpleNamespace

import pytest
from helpers import python, sets

# Each way out is recorded and stopped, so that this is safe even if the package were to take one.
WATCHED_RUN = """
import json, sys
import psutil, ray
from rllib_ugtc import cli
from rllib_ugtc.sampling.collector import Collector

report = {"attempts": [], "sockets": [], "children": [], "rollouts": 0}

def refuse(what):
    report["attempts"].append(what)
    raise PermissionError(what)

def audit(event, arguments):
    if event.startswith(("socket.connect", "socket.send", "socket.getaddr", "socket.gethostby")):
        refuse(f"{event} {arguments}")

def watched(*arguments, collect=Collector.collect):
    report["rollouts"] += 1
    report["sockets"] += map(str, psutil.Process().net_connections("inet"))
    report["children"] += map(str, psutil.Process().children())
    return collect(*arguments)

sys.addaudithook(audit)
ray.init = lambda *_, **__: refuse("ray.init")
ray.util.get_node_ip_address = lambda *_: refuse("address lookup")
Collector.collect = watched
file = sys.argv.pop(1)
try:
    cli.main()
finally:
    with open(file, "w") as out:
        json.dump(report, out)
"""

DEPLOYED = """
import sys
import numpy as np
from rllib_ugtc import UGTCModule, load_agent

agent = load_agent(sys.argv[1], best=True)
obs = np.zeros((2, 15))
advantages = UGTCModule(obs_dim=15).compute_advantages(obs, obs, np.ones(2), np.zeros(2))
print(agent.act(obs[0]).shape, list(advantages.shape), {"ray", "pybullet"} & set(sys.modules))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home, work, reports = (tmp_path_factory.mktemp(name) for name in ("home", "work", "reports"))
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_", "MPL"))}
    settings = sets(num_envs_per_env_runner=2, evaluation_duration=1, evaluation_interval=5)
    command = "train", "ugtc-ppo", "HopperBulletEnv-v0", "--steps", 160, *settings
    done = python(
        WATCHED_RUN, reports / "report.json", *command, cwd=work, env=kept | {"HOME": str(home)}
    )
    report = json.loads((reports / "report.json").read_text())
    assert report["rollouts"] == 10
    return SimpleNamespace(home=home, work=work, out=done.stdout, err=done.stderr, **report)


def test_it_starts_no_instance_and_contacts_nothing(run):
    assert (run.attempts, run.sockets, run.children) == ([], [], [])


def test_it_writes_only_its_run_folder(run):
    assert not list(run.home.iterdir())
    (folder,) = run.work.glob("*/*")
    assert list(run.work.iterdir()) == [folder.parent]
    assert (folder / "summary.json").exists()


def test_it_prints_only_its_own_lines(run):
    title, *progress = run.err.splitlines()
    assert title.startswith("ugtc-ppo on HopperBulletEnv-v0")
    assert [line for line in progress if not re.match(r" *\d+% +return", line)] == []
    assert run.out.startswith("Score")
    assert not re.search(r"(?i)\bray\b|warning|argv|build time", run.out)


def test_the_agent_and_the_plugin_work_without_ray(run):
    (folder,) = run.work.glob("*/*")
    assert python(DEPLOYED, folder).stdout == "(3,) [2] set()\n"
