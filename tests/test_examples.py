"""Every example runs, briefly."""

import math
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import TESTS, loop_ugtc
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from rllib_ugtc import UGTCModule, load_agent

EXAMPLES = TESTS.parent / "examples"
# Each one's steps, and a return that it reaches by then. Acting at random scores 22 on CartPole.
BRIEFLY = {
    "own_env": (4000, -200),
    "plain_pytorch": (6000, 50),
    "quick_start cartpole": (4000, 50),
    "quick_start hopper": (1, 0),
    "quick_start pendulum": (1050, -math.inf),
    "stock_rllib": (8000, 50),
    "with_stable_baselines3": (3000, 50),
}


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return example


def test_none_is_left_out():
    assert {name.split()[0] for name in BRIEFLY} == {path.stem for path in EXAMPLES.glob("*.py")}


@pytest.mark.parametrize("name", BRIEFLY)
def test_it_runs_and_leaves_nothing_behind(name, run, tmp_path):
    if name.endswith("hopper"):
        pytest.importorskip("mujoco")
    steps, floor = BRIEFLY[name]
    assert float(re.search(r"Final return (\S+)", run(*name.split(), "--steps", steps))[1]) > floor
    assert not list(tmp_path.iterdir())


def test_a_quick_start_writes_a_run_folder_when_asked(run):
    run("quick_start", "cartpole", "--steps", 1, "--out", "run")
    assert load_agent("run").settings.method == "ugtc-ppo"


def test_stable_baselines3_is_handed_ugtcs_advantages():
    torch.manual_seed(0)
    ugtc = UGTCModule(4, lr=0.0)
    callback = runpy.run_path(str(EXAMPLES / "with_stable_baselines3.py"))["UGTCAdvantages"](ugtc)
    envs = make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 18})
    model, steps, record = PPO("MlpPolicy", envs, n_steps=64, seed=0), [], callback._on_rollout_end
    callback._on_rollout_end = lambda: (steps.extend(callback.steps), record())
    model.train = lambda: None
    model.learn(128, callback=callback)
    reached, rewards, dones, truncated = map(np.stack, zip(*steps, strict=True))
    seen, terminated = model.rollout_buffer.observations, dones & ~truncated
    assert truncated.any() and terminated.any() and (rewards == 1).all()
    assert ((reached[:-1] == seen[1:]).all(2) == ~dones[:-1]).all()
    values = ugtc(seen).detach(), ugtc(reached).detach()
    expected, _ = loop_ugtc(rewards, *values, terminated, truncated, model.gamma)
    np.testing.assert_allclose(model.rollout_buffer.advantages, expected, atol=1e-3)
