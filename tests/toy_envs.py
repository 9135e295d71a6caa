"""Small envs with known answers. Importing this module registers those that have an id."""

import copy
import os
import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(low, high, shape=None, dtype=np.float32):
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)


def unit_box(size):
    return spaces.Box(-1, 1, (size,))


class Constant(gym.Env):
    """One state and a reward of 1. It ends after `length` steps as `ending` says, or never."""

    observation_space, action_space = unit_box(1), spaces.Discrete(2)

    def __init__(self, length=4, ending="truncated", reward=1.0):
        self.length, self.ending, self.reward = length, ending, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.time += 1
        over = self.time >= self.length
        terminated = over and self.ending in ("terminated", "both")
        truncated = over and self.ending in ("truncated", "both")
        return self.observe(), self.reward, terminated, truncated, {}


class Clock(Constant):
    """Shows its index and its time. Env i lasts `length + i * stride` steps."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, config):
        self.index = config.vector_index
        length = config.get("length", 3) + self.index * config.get("stride", 1)
        super().__init__(length, config.get("ending", "truncated"))

    def observe(self):
        return np.array([self.index, self.time], np.float32)


class Growing(Constant):
    """The k-th episode takes one step and pays k."""

    def __init__(self):
        super().__init__(1, "terminated", reward=0.0)

    def reset(self, *, seed=None, options=None):
        self.reward += 1
        return super().reset(seed=seed)


class Follow(gym.Env):
    """Shows x in [-1, 1] and pays `-scale * (a - best(x))^2`, for actions in [2, 10]."""

    observation_space, action_space = unit_box(1), box([2], [10])

    def __init__(self, scale=1.0, silent_steps=0):
        self.scale, self.silent_steps = scale, silent_steps

    @staticmethod
    def best(x):
        return 7 + 2 * x

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        self.silent_steps -= 1
        miss = float(action[0] - self.best(self.x[0])) ** 2
        reward = -self.scale * miss if self.silent_steps < 0 else 0.0
        return self.draw(), reward, False, self.time >= 5, {}


class AnySpaces(gym.Env):
    """Shows random observations, and insists on actions of its own space."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = (
            unit_box(2) if observations is None else copy.deepcopy(observations)
        )
        self.action_space = spaces.Discrete(2) if actions is None else actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        assert np.shape(action) == self.action_space.shape
        self.time += 1
        reward = float(np.sum(action))
        return self.observation_space.sample(), reward, False, self.time >= 3, {}


class GlobalDice(Constant):
    """Draws from the process-wide generators, as many users' envs do."""

    def observe(self):
        return np.array([np.random.rand() - random.random()], np.float32)


class Chatty(Constant):
    def observe(self):
        print("a word from the env")
        return super().observe()


class Broken(Constant):
    """From its sixth step on, it gives a NaN `reward` or an infinite `observation`."""

    def __init__(self, fault="reward"):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps > 5 and self.fault == "reward":
            reward = np.nan
        if self.steps > 5 and self.fault == "observation":
            observation[0] = np.inf
        return observation, reward, *rest


class Elsewhere(Follow):
    """Refuses to step in the process whose id it is given."""

    def __init__(self, forbidden):
        super().__init__()
        self.forbidden = forbidden

    def step(self, action):
        assert os.getpid() != self.forbidden
        return super().step(action)


for _env in (Constant, Follow, Chatty, Broken):
    gym.register(f"Toy{_env.__name__}-v0", _env)
