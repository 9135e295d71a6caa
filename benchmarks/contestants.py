"""Each library, set up for a workload. Each imports only itself, so that start-up is its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from benchmarks.workloads import Workload


class Trainer(NamedTuple):
    iterate: Callable[[], int]  # samples and learns once; returns the env steps taken so far
    envs: Any  # the batch of envs, whose first `step` ends start-up


def _make_env(name: str) -> gym.Env:
    if name not in gym.registry:
        import pybullet_envs_gymnasium  # noqa: F401
    return gym.make(name, disable_env_checker=True)


def _rllib_settings(workload: Workload) -> dict[str, Any]:
    """The settings that have the same names here and in stock RLlib."""
    return {
        "num_envs_per_env_runner": workload.envs,
        "rollout_fragment_length": workload.length,
        "minibatch_size": workload.minibatch,
        "num_epochs": workload.epochs,
        "lr": workload.lr,
        "gamma": workload.gamma,
        "clip_param": workload.clip,
        "grad_clip": workload.grad_clip,
        "vf_loss_coeff": workload.value_weight,
        "num_env_runners": 0,
        "evaluation_interval": None,
    }


@contextmanager
def _stepping(algorithm: Any) -> Iterator[Trainer]:
    def iterate() -> int:
        return int(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"])

    try:
        yield Trainer(iterate, algorithm.env_runner.env)
    finally:
        algorithm.stop()


def ours(method: str, workload: Workload, seed: int) -> AbstractContextManager[Trainer]:
    from rllib_ugtc import UGTCConfig
    from rllib_ugtc.settings.method import Method
    from rllib_ugtc.settings.schema import applies

    parts = Method.parse(method)
    settings = _rllib_settings(workload) | {
        "lambda_": workload.lambda_,
        "inner_steps": workload.inner_steps,
        "fcnet_hiddens": workload.hiddens,
        "fcnet_activation": workload.activation,
        "normalize_observations": True,
        "normalize_returns": True,
        "seed": seed,
    }
    if "off_policy" in parts.traits:
        settings |= {
            "updates_per_step": workload.epochs,
            "num_steps_sampled_before_learning_starts": workload.random_steps,
            "replay_capacity": workload.replay_capacity,
            "tau": workload.tau,
            "exploration_noise": workload.exploration_noise,
            "num_q_networks": 2,
            "policy_delay": 2,
            "grad_clip": None,
        }
    config = UGTCConfig(method, preset=False).environment(workload.env)
    config.training(**{name: value for name, value in settings.items() if applies(name, parts)})
    return _stepping(config.build_algo())


@contextmanager
def _sb3(name: str, workload: Workload, seed: int, **settings: Any) -> Iterator[Trainer]:
    import stable_baselines3
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv
    from torch import nn

    envs = DummyVecEnv([partial(_make_env, workload.env)] * workload.envs)
    model = getattr(stable_baselines3, name)(
        "MlpPolicy",
        envs,
        batch_size=workload.minibatch,
        learning_rate=workload.lr,
        gamma=workload.gamma,
        policy_kwargs={
            "net_arch": list(workload.hiddens),
            "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU}[workload.activation],
        },
        device="cpu",
        seed=seed,
        **settings,
    )
    model.set_logger(Logger(None, []))

    def iterate() -> int:
        model.learn(workload.batch, reset_num_timesteps=False, log_interval=None)
        return model.num_timesteps

    try:
        yield Trainer(iterate, envs)
    finally:
        envs.close()


def sb3_ppo(workload: Workload, seed: int) -> AbstractContextManager[Trainer]:
    return _sb3(
        "PPO",
        workload,
        seed,
        n_steps=workload.length,
        n_epochs=workload.epochs,
        gae_lambda=workload.lambda_,
        clip_range=workload.clip,
        max_grad_norm=workload.grad_clip,
        vf_coef=workload.value_weight,
    )


def _sb3_replay(workload: Workload) -> dict[str, Any]:
    return {
        "train_freq": workload.length,
        "gradient_steps": workload.epochs * workload.batch,
        "learning_starts": workload.random_steps,
        "buffer_size": workload.replay_capacity,
        "tau": workload.tau,
    }


def sb3_sac(workload: Workload, seed: int) -> AbstractContextManager[Trainer]:
    return _sb3("SAC", workload, seed, **_sb3_replay(workload))


@contextmanager
def sb3_td3(workload: Workload, seed: int) -> Iterator[Trainer]:
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    with _make_env(workload.env) as env:
        zeros = np.zeros(env.action_space.shape)
    noise = NormalActionNoise(zeros, zeros + workload.exploration_noise)
    with _sb3("TD3", workload, seed, action_noise=noise, **_sb3_replay(workload)) as trainer:
        yield trainer


@contextmanager
def rllib_ppo(workload: Workload, seed: int) -> Iterator[Trainer]:
    """`seed` goes to torch only: given one, RLlib switches torch to its slow, exact kernels."""
    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPO, PPOConfig
    from ray.tune.registry import register_env

    from rllib_ugtc.rllib import instance

    class Unlogged(PPO):
        def _setup_logdir(self) -> None:
            """Leave no folder in ~/ray_results."""

    torch.manual_seed(seed)
    # Stock RLlib would start an instance of its own, which contacts cloud metadata addresses.
    instance.start_private(num_cpus=1)
    try:
        register_env("workload", lambda _: _make_env(workload.env))
        config = (
            PPOConfig(Unlogged)
            .update_from_dict(_rllib_settings(workload))
            .environment("workload", disable_env_checking=True)
            .training(
                train_batch_size_per_learner=workload.batch,
                lambda_=workload.lambda_,
                use_kl_loss=False,
            )
            .reporting(log_gradients=False)
            .debugging(log_sys_usage=False)
            .rl_module(
                model_config={
                    "fcnet_hiddens": list(workload.hiddens),
                    "fcnet_activation": workload.activation,
                    "vf_share_layers": False,
                    "free_log_std": "Bullet" in workload.env,
                }
            )
        )
        with _stepping(config.build_algo()) as trainer:
            yield trainer
    finally:
        ray.shutdown()


CONTESTANTS: dict[str, Callable[[Workload, int], AbstractContextManager[Trainer]]] = {
    **{
        method: partial(ours, method)
        for method in ("ppo", "ugtc-ppo", "lt-ppo", "sac", "ugtc-sac", "td3", "ugtc-td3")
    },
    "sb3-ppo": sb3_ppo,
    "sb3-sac": sb3_sac,
    "sb3-td3": sb3_td3,
    "rllib-ppo": rllib_ppo,
}
