"""`ugtc sweep` as a process of its own, on a user's env, killed and interrupted on the way."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.logs import read_table

ENV = """
import pathlib, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Slow(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 16 and pathlib.Path("brake").exists():
            pathlib.Path("reached").touch()
            time.sleep(0.05)
        return super().step(action)

gym.register("Slow-v0", entry_point="mine:Slow", max_episode_steps=50)
"""
SWEEP = """
methods: a2c
envs: [CartPole-v1, mine:Slow-v0]
steps: 2000
max_concurrent_trials: 1
settings: {num_envs_per_env_runner: 1, rollout_fragment_length: 8, checkpoint_seconds: %s}
"""


def launch(folder, stop=None):
    """Run the sweep, calling `stop` with its process once the slow trial is under way."""
    (folder / "reached").unlink(missing_ok=True)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "rllib_ugtc", "sweep", "my.yaml"],
        cwd=folder,
        env=os.environ | {"HOME": str(folder / "home"), "RAY_ADDRESS": "local"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    family = []
    try:
        deadline = time.monotonic() + 180
        while stop and not (folder / "reached").exists():
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        if stop:
            family = psutil.Process(process.pid).children(recursive=True)
            stop(process)
        out, err = process.communicate(timeout=180)
        _, alive = psutil.wait_procs(family, timeout=0)
        trials = [p for p in alive if p.status() != "zombie" and "StageTrainable" in p.name()]
        assert not psutil.wait_procs(trials, timeout=60)[1]
        return process.returncode, out, err
    finally:
        for member in [process, *family]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def signal_every_process(process):
    """As `timeout` does to the process and its group, and a job scheduler to each process."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    os.killpg(process.pid, signal.SIGTERM)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGHUP)
            member.terminate()


def test_a_sweep_survives_kill_ctrl_c_and_sigterm(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "mine.py").write_text(ENV)
    (tmp_path / "brake").touch()
    out = tmp_path / "sweeps/my"
    quick, slow = out / "CartPole-v1/a2c/seed0", out / "mine.Slow-v0/a2c/seed0"

    def saved():
        return checkpoint.load(slow).progress["env_steps"]

    (tmp_path / "my.yaml").write_text(SWEEP % "1e-9")
    launch(tmp_path, subprocess.Popen.kill)
    finished, reached = (quick / "summary.json").read_text(), saved()
    first_rows = read_table(slow)["wall_seconds"][:2].tolist()

    (tmp_path / "my.yaml").write_text(SWEEP % "1e9")  # from here on, only a signal saves
    for stop in (lambda p: os.killpg(p.pid, signal.SIGINT), signal_every_process):
        status, _, err = launch(tmp_path, stop)
        assert status == 1 and saved() > reached
        reached = saved()
        assert f"unfinished: mine.Slow-v0/a2c/seed0, saved at {reached} steps" in err
        assert err.endswith("To continue: ugtc sweep my.yaml\n")

    (tmp_path / "brake").unlink()
    status, shown, err = launch(tmp_path)
    assert status == 0
    assert [line for line in err.splitlines() if "running" not in line] == [
        f"2 trials in {out}, 1 already done"
    ]
    assert [line.split()[0] for line in shown.splitlines()] == [
        *("env", "CartPole-v1", "mine:Slow-v0", "Report")
    ]
    assert (quick / "summary.json").read_text() == finished
    assert json.loads((slow / "summary.json").read_text())["env_steps"] == 2000
    table = read_table(slow)
    assert table["env_steps"].tolist() == list(range(8, 2001, 8))
    assert table["wall_seconds"][:2].tolist() == first_rows
    assert (out / "report.html").is_file()
    assert not list((tmp_path / "home").iterdir())
