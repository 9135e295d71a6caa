"""Score against training time on a PyBullet task: `python -m benchmarks.wall_time METHOD ENV`.

METHOD is one of ours, with its preset, or `sb3-ppo` or `sb3-sac` with the RL Baselines3 Zoo's
settings. Time is one thread's processor time, without evaluation. A score is ten episodes' mean.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

# Trains a little and gives the env steps so far; scores the policy.
Contestant = tuple[Callable[[], int], Callable[[], float]]

ZOO_SAC = {
    "learning_rate": 7.3e-4,
    "gamma": 0.98,
    "tau": 0.02,
    "buffer_size": 300_000,
    "train_freq": 8,
    "gradient_steps": 8,
    "learning_starts": 10_000,
    "policy_kwargs": {"log_std_init": -3, "net_arch": [400, 300]},
}


def zoo_ppo(reacher: bool) -> dict[str, Any]:
    """But for the decay of the clip range, which costs no time."""
    return {
        "n_steps": 512,
        "batch_size": 64 if reacher else 128,
        "n_epochs": 20,
        "learning_rate": 3e-5,
        "gae_lambda": 0.9,
        "clip_range": 0.4,
        "sde_sample_freq": 4,
        "policy_kwargs": {
            "log_std_init": -2.7 if reacher else -2,
            "net_arch": [256, 256],
            "activation_fn": torch.nn.ReLU,
        },
    }


def ours(method: str, env: str, seed: int) -> Contestant:
    from rllib_ugtc import UGTCConfig

    algorithm = (
        UGTCConfig(method).environment(env).training(seed=seed, bullet_processes=1).build_algo()
    )
    return (
        lambda: algorithm.train()["num_env_steps_sampled_lifetime"],
        lambda: algorithm.evaluate()["env_runners"]["episode_return_mean"],
    )


def sb3(method: str, env: str, seed: int) -> Contestant:
    import pybullet_envs_gymnasium  # noqa: F401
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import VecNormalize

    common = {"use_sde": True, "device": "cpu", "seed": seed}
    judge = make_vec_env(env, seed=seed + 1000)
    if method == "sb3-sac":
        model = SAC("MlpPolicy", make_vec_env(env, seed=seed), **ZOO_SAC, **common)
    else:
        reacher = env.startswith("Reacher")
        envs = VecNormalize(make_vec_env(env, 8 if reacher else 16, seed))
        model = PPO("MlpPolicy", envs, **zoo_ppo(reacher), **common)
        judge = VecNormalize(judge, training=False, norm_reward=False)
        judge.obs_rms = envs.obs_rms
    model.set_logger(Logger(None, []))
    return (
        lambda: model.learn(256, reset_num_timesteps=False, log_interval=None).num_timesteps,
        lambda: evaluate_policy(model, judge, 10)[0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("env")
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--scores", type=int, default=10, help="how many, evenly spaced")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    make = sb3 if options.method in ("sb3-ppo", "sb3-sac") else ours
    train, score = make(options.method, options.env, options.seed)
    spent, steps = 0.0, 0
    for part in range(1, options.scores + 1):
        while spent < options.seconds * part / options.scores:
            start = time.process_time()
            steps = train()
            spent += time.process_time() - start
        print(
            f"{spent:5.0f} s  {steps:9,} steps  {steps / spent:6,.0f} a second  score {score():.1f}"
        )


if __name__ == "__main__":
    main()
