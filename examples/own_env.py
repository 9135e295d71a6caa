"""Train on an env of your own, save the agent, load it, and ask how far to trust its values.

From this folder, the command takes the same env: `ugtc train ugtc-lt-ppo own_env:Thermostat`.
"""

import argparse
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ugtc import UGTCConfig, load_agent


class Thermostat(gym.Env):
    """Hold a draughty room at `target` degrees, with a heater of 0 to 5 kW."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(0, 5, (1,))

    def __init__(self, target: float = 20.0) -> None:
        self.target = target

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.temperature, self.time = self.np_random.uniform(10, 30), 0
        return np.array([self.temperature], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        draught = 0.1 * (self.temperature - 5) + self.np_random.normal(0, 0.2)
        self.temperature += float(action[0]) - draught
        self.time += 1
        reward = -abs(self.temperature - self.target)
        # The room goes on after 50 steps, so that is a truncation and no terminal state.
        return np.array([self.temperature], np.float32), reward, False, self.time >= 50, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="100k", help="env steps; default: %(default)s")
    arguments = parser.parse_args()

    algorithm = (
        UGTCConfig("ugtc-lt-ppo")
        .environment(Thermostat, env_config={"target": 21.0})
        .env_runners(num_envs_per_env_runner=8, rollout_fragment_length=32)
        .training(steps=arguments.steps, gamma=0.9)
        .build_algo()
    )
    while not algorithm.train()["done"]:
        pass
    print(f"Final return {algorithm.evaluate()['env_runners']['episode_return_mean']:.1f}")

    with tempfile.TemporaryDirectory() as folder:
        algorithm.save_to_path(folder)
        algorithm.stop()
        agent = load_agent(folder)  # this needs no Ray
    for temperature in (15, 21, 27):
        observation = np.array([temperature], np.float32)
        value, low, high = agent.value_interval(observation, level=0.95)
        power = agent.act(observation)[0]
        print(
            f"At {temperature} degrees: {power:.1f} kW, value {value:.1f} [{low:.1f}, {high:.1f}]"
        )


if __name__ == "__main__":
    main()
