"""Q intervals against exact values: `python -m benchmarks.known_q`.

The task is a noisy walk on a line, steered by one action, with a noisy reward. Its Q follows from
the exploring policy by quadrature and one linear solve.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy.stats import norm

from benchmarks.studies import Row, arguments, print_intervals, run_rows
from rllib_ugtc import Agent
from rllib_ugtc.agent.calibration.truth import Truth

PLACES = np.linspace(-1, 1, 41, dtype=np.float32)
DRAWS = 64  # of the policy's noise, at its quantiles
PAIRS = 500


def mean_reward(x: Any, action: Any) -> Any:
    return np.cos(4 * x - 1) - 0.5 * action**2


def chances(x: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Of reaching each of PLACES, along a new last axis."""
    weights = np.exp(-0.5 * ((PLACES - (0.9 * x + 0.3 * action)[..., None]) / 0.2) ** 2)
    return weights / weights.sum(-1, keepdims=True, dtype=np.float64)


class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x = self.np_random.choice(PLACES, 1)
        return self.x, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = mean_reward(self.x, action).item() + self.np_random.normal()
        self.x = self.np_random.choice(PLACES, 1, p=chances(self.x, action)[0])
        return self.x, reward, False, False, {}


if "Walk-v0" not in gym.registry:  # this file is imported both as a program and by name
    gym.register("Walk-v0", Walk, max_episode_steps=100)


def exact_q(agent: Agent) -> Truth:
    """At pairs of a state and an action, drawn as the policy meets them."""
    x, gamma = PLACES.repeat(DRAWS), agent.settings.gamma
    noise = torch.tensor(norm.ppf((np.arange(DRAWS) + 0.5) / DRAWS)).float().repeat(1, len(PLACES))
    actions = agent.model.act(torch.from_numpy(x[:, None]), noise).numpy()[:, 0]
    rewards, moves = mean_reward(x, actions), chances(x, actions)
    flow = moves.reshape(len(PLACES), DRAWS, -1).mean(1)
    values = np.linalg.solve(np.eye(len(PLACES)) - gamma * flow, rewards.reshape(-1, DRAWS).mean(1))
    visits = np.linalg.matrix_power(flow, 50).mean(0).repeat(DRAWS)
    met = np.random.default_rng(0).choice(len(x), PAIRS, p=visits / visits.sum())
    q = (rewards + gamma * moves @ values)[met]
    return Truth(np.stack([x, actions], 1)[met], q, np.zeros_like(q))


def main() -> None:
    settings = {"env": "benchmarks.known_q:Walk-v0", "steps": "20k", "gamma": 0.9}
    settings |= {"fcnet_hiddens": [64, 64], "minibatch_size": 128}
    rows = [
        Row(f"Walk | {method}", settings | {"method": method}, exact_q)
        for method in ("lt-sac", "lt-td3")
    ]
    print_intervals(run_rows(rows, arguments(__doc__, seeds=10)))


if __name__ == "__main__":
    main()
