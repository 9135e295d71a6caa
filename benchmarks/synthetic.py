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

_SETTINGS = {
    "continuous_inputs": (True,) * 22,  # the shapes of Walker2D
    "action_size": 6,
    "action_choices": (),
    "total_envs": 16,
    "length": 256,
    "log_std_init": -1.0,
    "bfloat16": False,
    "num_steps_sampled_before_learning_starts": 0,
    "replay_capacity": 10_000,
}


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
