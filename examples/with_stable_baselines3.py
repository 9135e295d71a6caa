"""`UGTCModule` in place of GAE in Stable-Baselines3's PPO, on CartPole. Needs the `bench` extra."""

import argparse

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rllib_ugtc import UGTCModule


class UGTCAdvantages(BaseCallback):
    """Overwrites each rollout's advantages with UGTC's, then trains UGTC's critics on it."""

    def __init__(self, ugtc: UGTCModule) -> None:
        super().__init__()
        self.ugtc = ugtc
        self.steps: list[tuple[np.ndarray, ...]] = []

    def _on_step(self) -> bool:
        # The buffer has no final observations, and folds time limits into its rewards.
        infos, seen = self.locals["infos"], self.locals["new_obs"]
        next_obs = [i.get("terminal_observation", obs) for i, obs in zip(infos, seen, strict=True)]
        truncated = [info.get("TimeLimit.truncated", False) for info in infos]
        step = next_obs, self.locals["rewards"], self.locals["dones"], truncated
        self.steps.append(tuple(map(np.array, step)))
        return True

    def _on_rollout_end(self) -> None:
        next_obs, rewards, dones, truncated = map(np.stack, zip(*self.steps, strict=True))
        self.steps.clear()
        buffer = self.model.rollout_buffer
        advantages = self.ugtc.compute_advantages(
            buffer.observations, next_obs, rewards, dones, self.model.gamma, truncated
        )
        buffer.advantages = advantages.numpy()
        self.ugtc.update(epochs=self.model.n_epochs, minibatch_size=self.model.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000, help="default: %(default)s")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # more only slow networks this small
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8),
        n_steps=64,
        batch_size=256,
        gamma=0.98,
        learning_rate=1e-3,
        vf_coef=0.0,  # nothing reads PPO's own critic any more
        device="cpu",
        seed=0,
    )
    ugtc = UGTCModule(obs_dim=4, gate_momentum=0)
    model.learn(arguments.steps, callback=UGTCAdvantages(ugtc))
    mean, _ = evaluate_policy(model, make_vec_env("CartPole-v1", seed=1), n_eval_episodes=10)
    print(f"Final return {mean:.1f}")


if __name__ == "__main__":
    main()
