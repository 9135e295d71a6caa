"""What the Learner checks and keeps when settings are large, or change."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from helpers import running, same, small_config, trained, weights_after
from ray.rllib.core.learner.learner import Learner
from toy_envs import unit_box

from rllib_ugtc import UGTC, InputError
from rllib_ugtc.rllib import memory

REPLAY = {
    "num_steps_sampled_before_learning_starts": 16,
    "updates_per_step": 0.125,
    "minibatch_size": 16,
}


@pytest.mark.parametrize(
    ("method", "settings", "named"),
    [
        ("ppo", {"rollout_fragment_length": 1_000_000}, "rollout_fragment_length"),
        ("lt-ppo", {"fcnet_hiddens": [256, 256], "pool_size": 1024}, "pool_size"),
        ("sac", {"replay_capacity": 10**8, "steps": 10**8}, "replay_capacity"),
    ],
)
def test_what_cannot_fit_is_named_before_training(method, settings, named, monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 28))
    with pytest.raises(InputError, match=f"{named}=.*GiB.*lower it to"):
        small_config(method, "Pendulum-v1", **settings).build_algo()


def test_a_replay_takes_room_for_its_run_and_grows_if_that_goes_on():
    grown = weights_after(8, "ugtc-sac", "Pendulum-v1", replay_capacity=10**13, steps=32, **REPLAY)
    assert same(grown, weights_after(8, "ugtc-sac", "Pendulum-v1", replay_capacity=256, **REPLAY))


def test_a_gpu_in_this_process_starts_no_ray(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "get_gpu_ids", ray.init)  # it would start Ray by itself
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices = []

    def build(learner):
        devices.append(learner._device)
        raise NotImplementedError

    monkeypatch.setattr(Learner, "build", build)
    with pytest.raises(NotImplementedError):
        small_config(num_gpus_per_learner=1).build_algo()
    assert devices == [torch.device("cuda", 0)]


class Ones(gym.Env):
    """A reward of 1 for ever, so every value is 1 / (1 - gamma)."""

    observation_space = action_space = unit_box(1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {}


def test_intervals_follow_a_changed_discount(tmp_path):
    with trained(80, "lt-a2c", Ones, gamma=0.9, rollout_fragment_length=32) as algorithm:
        assert algorithm.agent().value_interval([0])[0] == pytest.approx(10, abs=0.5)
        algorithm.save_to_path(tmp_path)
    with running(UGTC.from_checkpoint(tmp_path, gamma=0.5)) as algorithm:
        for _ in range(8):
            algorithm.train()
        assert algorithm.agent().value_interval([0])[0] == pytest.approx(2, abs=0.5)
