"""Trainers and rollouts made up from torch alone, for a machine that has nothing else."""

from types import SimpleNamespace
from typing import Any

import torch

from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.algorithms.policy_gradient import PolicyGradient
from rllib_ugtc.core.algorithms.sac import SAC
from rllib_ugtc.core.algorithms.td3 import TD3
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.specs import (
    ChainSpec,
    GateSpec,
    ModelSpec,
    QSpec,
    Rates,
    ReplaySpec,
    UpdateSpec,
    pick,
)

RATES = Rates(lr=3e-4, clip_param=0.2, entropy_coeff=0.01, critic_lr=1e-3)

# The shapes of Walker2D.
# fmt: off
_SETTINGS = {
    "continuous_inputs": (True,) * 22, "action_size": 6, "action_choices": (), "seed": 0,
    "fcnet_hiddens": (64, 64), "fcnet_activation": "tanh", "log_std_init": -1.0, "use_sde": False,
    "sde_sample_freq": 4, "normalize_observations": True, "normalize_returns": True, "gamma": 0.99,
    "lambda_": 0.95, "num_epochs": 10, "minibatch_size": 256, "optimizer": "adam", "grad_clip": 0.5,
    "vf_loss_coeff": 0.5, "normalize_advantages": True, "total_envs": 16, "length": 256,
    "sampler": "sghmc", "preconditioned": True, "friction": 0.1, "inner_steps": 5, "prior_std": 1.0,
    "pseudo_population": 10_000, "noise_scale": None, "noise_gain": 1.0,
    "importance_weight": "none", "bfloat16": False, "split_ensemble": False,
    "num_q_networks": 2, "num_steps_sampled_before_learning_starts": 0, "initial_alpha": 1.0,
    "exploration_noise": 0.1, "advantage_width": 0.3, "optimism": 0.0, "optimism_kl": 0.5,
    "replay_capacity": 10_000, "updates_per_step": 1.0, "tau": 0.005, "target_noise": 0.2,
    "target_noise_clip": 0.5, "target_entropy": None, "advantage_weight": 0.003,
    "advantage_window": 16, "q_subset": None, "backup_sharpness": 0.0,
}
# fmt: on


class Exercise:
    """A trainer on `device`, and a fixed series of random rollouts for it."""

    def __init__(self, method: str, device: str, **changes: Any) -> None:
        *parts, backbone = method.split("-")
        given = SimpleNamespace(**_SETTINGS | {"policy_delay": 1 + (backbone == "td3")} | changes)
        off_policy = backbone != "ppo"
        given.q = pick(QSpec, given, stochastic=backbone == "sac") if off_policy else None
        given.replay = pick(ReplaySpec, given) if off_policy else None
        given.ugtc = GateSpec() if "ugtc" in parts else None
        given.chain = pick(ChainSpec, given) if "lt" in parts else None
        given.kept_samples = 16 if "lt" in parts else 0
        kind = QModel if off_policy else Model
        trainer = {"ppo": PolicyGradient, "sac": SAC, "td3": TD3}[backbone]
        self.runner = kind(pick(ModelSpec, given))  # stays on the CPU, and is never trained
        self.model = kind(pick(ModelSpec, given)).to(device)
        self.trainer = trainer(self.model, pick(UpdateSpec, given))
        self.shape = given.length, given.total_envs

    def rollout(self, iteration: int) -> Rollout:
        generator, (length, envs) = torch.Generator().manual_seed(iteration), self.shape
        observations = torch.randn(length + 1, envs, 22, generator=generator)
        noise = next(self.runner.distribution.noise(1, length * envs, generator))
        actions = self.runner.act(observations[:-1].flatten(0, 1), noise).float()
        rewards, chance = (
            observations[:-1, :, 0].clone(),
            torch.rand(self.shape, generator=generator),
        )
        steps = Transitions(rewards, chance < 0.02, chance > 0.99)
        finals = torch.randn(int(steps.truncated.sum()), 22, generator=generator)
        rollout = Rollout(
            observations, actions.reshape(length, envs, -1), steps, finals, 3 * rewards
        )
        if isinstance(self.runner, Model):
            rollout.log_probs = self.runner.log_probs(rollout)
            rollout.estimate = self.runner.estimate(rollout)
        return rollout
