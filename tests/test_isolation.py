"""An env's randomness is its own and repeatable, and its code may use autograd."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import same, trained, weights, weights_after
from toy_envs import Constant, unit_box

from rllib_ugtc import UGTC

SPARE = unit_box(1)
DRAWS = {
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.normal(),
    "torch": lambda _: torch.rand(()).item(),
    "observation space": lambda env: env.observation_space.sample().item(),
    "action space": lambda env: env.action_space.sample(),
    "nested space": lambda env: env.goals.sample()["place"].item(),
    "module's space": lambda _: SPARE.sample().item(),
}
HOOKED = {"callbacks_on_episode_step": lambda **_: random.random()}


class Drawing(Constant):
    def __init__(self, source="all"):
        super().__init__(length=5)
        self.draws = list(DRAWS.values()) if source == "all" else [DRAWS[source]]
        self.goals = gym.spaces.Dict(place=unit_box(1))
        self.layout = random.random() + np.random.rand() + torch.rand(()).item()

    def observe(self):
        return np.float32([self.layout + sum(draw(self) for draw in self.draws)])

    def get_env_state(self):
        return self.time

    def set_env_state(self, state):
        self.time = state

    def close(self):
        random.seed(0)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def draw_all():
    return random.random(), np.random.normal(), torch.rand(()).item()


@pytest.mark.parametrize(
    "settings", [{"env": "CartPole-v1"}, {"env": Drawing}, {"env": Drawing} | HOOKED]
)
def test_the_callers_generators_are_left_as_they_were(settings, tmp_path):
    seed_all(5)
    expected = [draw_all() for _ in range(4)]
    seed_all(5)
    drawn = [draw_all()]
    with trained(1, **settings) as algorithm:
        drawn.append(draw_all())
        algorithm.evaluate(), algorithm.save_to_path(tmp_path)
        drawn.append(draw_all())
    restored = UGTC.from_checkpoint(tmp_path, **settings)
    restored.train(), restored.stop()
    assert [*drawn, draw_all()] == expected


@pytest.mark.parametrize("source", DRAWS)
def test_a_seed_fixes_the_weights_whether_or_not_evaluation_runs(source):
    task = {"env": Drawing, "env_config": {"source": source}}
    seed_all(1)
    plain = weights_after(2, **task)
    seed_all(2)
    assert same(plain, weights_after(2, **task, evaluation_interval=1))


def test_the_envs_streams_are_saved(tmp_path):
    with trained(1, env=Drawing) as algorithm:
        algorithm.save_to_path(tmp_path)
        algorithm.train()
        expected = weights(algorithm)
    with trained(0, env=Drawing) as algorithm:
        algorithm.restore_from_path(tmp_path)
        algorithm.train()
        assert same(weights(algorithm), expected)


def test_a_wrapper_that_shows_the_time_resumes_in_mid_episode(tmp_path):
    task = {"env": "Pendulum-v1", "wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}
    with trained(1, **task) as algorithm:
        algorithm.restore_from_path(algorithm.save_to_path(tmp_path))
        assert algorithm.env_runner.sample().observations[:, 0, -1].tolist() == [*range(8, 17)]


def slope(*_, **__):
    x = torch.tensor(3.0, requires_grad=True)
    (x * x).backward()
    return x.grad.item()


class Differentiating(Constant):
    def step(self, action):
        self.reward = slope()
        return super().step(action)


@pytest.mark.parametrize("hooks", [{}, {"callbacks_on_episode_step": slope}])
def test_envs_and_hooks_may_use_autograd(hooks):
    with trained(1, env=Differentiating, **hooks) as algorithm, torch.no_grad():
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 4 * 6
        assert not torch.is_grad_enabled()
