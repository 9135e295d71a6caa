"""Each library, set up for a workload. Each imports only itself, so that start-up is its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.workloads import Workload


class Trainer(NamedTuple):
    iterate: Callable[[], int]  # samples and learns once; returns the env steps taken so far
    envs: Any  # the batch of envs, whose first `step` ends start-up


def _pendulum_in_parts() -> gym.Env:
    env, box = gym.make("Pendulum-v1", disable_env_checker=True), gym.spaces.Box
    space = gym.spaces.Dict(angle=box(-1, 1, (2,)), speed=box(-8, 8, (1,)))
    return gym.wrappers.TransformObservation(env, lambda o: {"angle": o[:2], "speed": o[2:]}, space)


gym.register("DictPendulum-v0", _pendulum_in_parts)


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


def our_settings(method: str, workload: Workload, seed: int) -> dict[str, Any]:
    from rllib_ugtc.settings.method import Method
    from rllib_ugtc.settings.schema import applies

    parts = Method.parse(method)
    settings = _rllib_settings(workload) | {
        "lambda_": workload.lambda_,
        "fcnet_hiddens": list(workload.hiddens),
        "fcnet_activation": workload.activation,
        "seed": seed,
        "bullet_processes": 1,
    }
    if parts.backbone == "a2c":
        settings |= {"clip_param": None}
    if parts.backbone == "ppo":  # the guard takes its time, and never saves a gradient step
        settings |= {"target_kl": 1e9}
    if workload.encoder:
        settings |= {"encoder": "benchmarks.extractor:Extractor"}
    if "off_policy" in parts.traits:
        settings |= {
            "updates_per_step": workload.epochs,
            "num_steps_sampled_before_learning_starts": workload.random_steps,
            "replay_capacity": workload.replay_capacity,
            "tau": workload.tau,
            "exploration_noise": workload.exploration_noise,
            "grad_clip": None,
        }
    return {name: value for name, value in settings.items() if applies(name, parts)}


def ours(method: str, workload: Workload, seed: int) -> AbstractContextManager[Trainer]:
    from rllib_ugtc import UGTCConfig

    config = UGTCConfig(method, preset=False).environment(workload.env)
    return _stepping(config.training(**our_settings(method, workload, seed)).build_algo())


@contextmanager
def stable_baselines(
    library: str, backbone: str, workload: Workload, seed: int
) -> Iterator[Trainer]:
    """`library` is `sb3`, or `sbx`: its twin on JAX."""
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    from benchmarks.extractor import Extractor

    if library == "sbx":
        import sbx as algorithms
        from flax.linen import relu, tanh
    else:
        import stable_baselines3 as algorithms
        from torch.nn import ReLU as relu
        from torch.nn import Tanh as tanh

    envs = DummyVecEnv([partial(_make_env, workload.env)] * workload.envs)
    model = getattr(algorithms, backbone.upper())(
        "MultiInputPolicy" if isinstance(envs.observation_space, gym.spaces.Dict) else "MlpPolicy",
        envs,
        learning_rate=workload.lr,
        gamma=workload.gamma,
        policy_kwargs={
            "net_arch": list(workload.hiddens),
            "activation_fn": {"tanh": tanh, "relu": relu}[workload.activation],
        }
        | ({"features_extractor_class": Extractor} if workload.encoder else {}),
        device="cpu",
        seed=seed,
        **_sb3_settings(backbone, workload, envs.action_space),
    )
    model.set_logger(Logger(None, []))

    def iterate() -> int:
        model.learn(workload.batch, reset_num_timesteps=False, log_interval=None)
        return model.num_timesteps

    try:
        yield Trainer(iterate, envs)
    finally:
        envs.close()


def _sb3_settings(backbone: str, workload: Workload, actions: gym.Space) -> dict[str, Any]:
    from stable_baselines3.common.noise import NormalActionNoise

    if backbone in ("ppo", "a2c"):
        on_policy = {
            "n_steps": workload.length,
            "gae_lambda": workload.lambda_,
            "max_grad_norm": workload.grad_clip,
            "vf_coef": workload.value_weight,
        }
        ppo = {
            "batch_size": workload.minibatch,
            "n_epochs": workload.epochs,
            "clip_range": workload.clip,
        }
        return on_policy | (ppo if backbone == "ppo" else {})
    off_policy = {
        "batch_size": workload.minibatch,
        "train_freq": workload.length,
        "gradient_steps": round(workload.epochs * workload.batch),
        "learning_starts": workload.random_steps,
        "buffer_size": workload.replay_capacity,
        "tau": workload.tau,
    }
    zeros = np.zeros(actions.shape)
    noise = NormalActionNoise(zeros, zeros + workload.exploration_noise)
    return off_policy | ({} if backbone == "sac" else {"action_noise": noise})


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


def enter(name: str, workload: Workload, seed: int) -> AbstractContextManager[Trainer]:
    """`name` is one of our methods, `rllib-ppo`, or `sb3-` or `sbx-` and a backbone."""
    library, _, backbone = name.partition("-")
    if library in ("sb3", "sbx"):
        return stable_baselines(library, backbone, workload, seed)
    return rllib_ppo(workload, seed) if library == "rllib" else ours(name, workload, seed)
