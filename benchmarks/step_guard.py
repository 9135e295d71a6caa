"""PPO with and without `target_kl`, on a task that it masters: `python -m benchmarks.step_guard`.

Each figure is a training return, as the median over seeds and then the worst of them.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

from benchmarks.command import print_header, print_row
from rllib_ugtc import UGTCConfig

SEEDS = range(10, 13)
TARGETS = (None, 0.02, 0.05, 0.2)


class Aim(VectorEnv):
    """Ten shots at targets within ±`reach`. The best return is 0, and doing nothing gives -5."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(
        self, num_envs: int, max_episode_steps: int = 0, bound: float = 1, reach: float = 1
    ) -> None:
        self.num_envs, self.reach = num_envs, reach
        self.single_observation_space = Box(-1, 1, (1,))
        self.single_action_space = Box(-bound, bound, (1,))

    def observe(self) -> np.ndarray:
        self.targets = self.np_random.uniform(-1, 1, (self.num_envs, 1))
        return self.targets

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed and seed[0])
        self.shots = np.zeros(self.num_envs, int)
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> Any:
        rewards = -np.abs(actions / self.reach - self.targets)[:, 0]
        self.shots += 1
        return self.observe(), rewards, self.shots == 10, self.shots < 0, {}


class AimAlone(gym.Env):
    """Only for its signature and spaces: the batch is what runs."""

    def __init__(self, bound: float = 1, reach: float = 1) -> None:
        self.observation_space, self.action_space = Box(-1, 1, (1,)), Box(-bound, bound, (1,))


gym.register("Aim-v0", AimAlone, vector_entry_point=Aim)


def returns(steps: int, **settings: Any) -> list[float]:
    """The mean training return after each iteration, at a constant step size."""
    config = UGTCConfig("ppo").environment("Aim-v0").training(**{"lr": 1e-3} | settings)
    algorithm = config.build_algo()
    try:
        results = (algorithm.train() for _ in range(steps // algorithm.settings.rollout_steps))
        return [result["env_runners"]["episode_return_mean"] for result in results]
    finally:
        algorithm.stop()


def main() -> None:
    print_header(
        "`target_kl`", "±1: lowest from 200k to 400k steps", "±1: at 400k", "±1,000: at 200k"
    )
    for target in TARGETS:
        fitting = np.array([returns(400_000, seed=s, target_kl=target) for s in SEEDS])
        wide = [
            returns(200_000, seed=s, target_kl=target, env_config={"bound": 1000}) for s in SEEDS
        ]
        columns = fitting[:, fitting.shape[1] // 2 :].min(1), fitting[:, -1], np.array(wide)[:, -1]
        print_row([target or "null", *(f"{np.median(c):.2f} ({c.min():.2f})" for c in columns)])


if __name__ == "__main__":
    main()
