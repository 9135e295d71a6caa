"""Score against training time on HopperBulletEnv-v0: `python -m benchmarks.wall_time METHOD`.

METHOD is one of ours, with its preset, or `sb3-sac` with the RL Baselines3 Zoo's settings. Time
is one thread's processor time, without evaluation. Each score is the mean of ten episodes.
"""

import argparse
import time
from collections.abc import Callable

import torch

ENV = "HopperBulletEnv-v0"

# Trains a little and gives the env steps so far; scores the policy.
Contestant = tuple[Callable[[], int], Callable[[], float]]


def ours(method: str, seed: int) -> Contestant:
    from rllib_ugtc import UGTCConfig

    algorithm = (
        UGTCConfig(method).environment(ENV).training(seed=seed, bullet_processes=1).build_algo()
    )
    return (
        lambda: algorithm.train()["num_env_steps_sampled_lifetime"],
        lambda: algorithm.evaluate()["env_runners"]["episode_return_mean"],
    )


def sb3_sac(seed: int) -> Contestant:
    import pybullet_envs_gymnasium  # noqa: F401
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.logger import Logger

    model = SAC(
        "MlpPolicy",
        make_vec_env(ENV, seed=seed),
        learning_rate=7.3e-4,
        gamma=0.98,
        tau=0.02,
        buffer_size=300_000,
        train_freq=8,
        gradient_steps=8,
        learning_starts=10_000,
        use_sde=True,
        policy_kwargs={"log_std_init": -3, "net_arch": [400, 300]},
        device="cpu",
        seed=seed,
    )
    model.set_logger(Logger(None, []))
    judge = make_vec_env(ENV, seed=seed + 1000)
    return (
        lambda: model.learn(256, reset_num_timesteps=False, log_interval=None).num_timesteps,
        lambda: evaluate_policy(model, judge, 10)[0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    method, seed = options.method, options.seed
    train, score = sb3_sac(seed) if method == "sb3-sac" else ours(method, seed)
    spent, steps = 0.0, 0
    for minutes in range(2, options.minutes + 1, 2):
        while spent < 60 * minutes:
            start = time.process_time()
            steps = train()
            spent += time.process_time() - start
        print(f"{method}  {minutes:2} min  {steps:9,} steps  score {score():6.0f}", flush=True)


if __name__ == "__main__":
    main()
