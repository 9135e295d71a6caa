"""The on-policy agent: an actor, and critics of its states' values."""

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages.critics import Critics, GatedCritics
from rllib_ugtc.core.advantages.estimators import Estimate
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.distributions.gaussian import (
    Categorical,
    Distribution,
    Gaussian,
    StateDependentGaussian,
)
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.core.networks.mlp import StackedMLP, chunks
from rllib_ugtc.core.specs import ModelSpec


class Model(Policy):
    def __init__(self, spec: ModelSpec) -> None:
        generator = seeding.generator(spec.seed, seeding.Stream.WEIGHTS)
        super().__init__(spec, _distribution(spec), generator)
        inputs, activation = len(spec.continuous_inputs), spec.fcnet_activation
        self.critics = (
            GatedCritics(inputs, activation, spec.ugtc, generator)
            if spec.ugtc
            else Critics(inputs, spec.fcnet_hiddens, activation, spec.lambda_, generator)
        )
        self._seal()

    def value_networks(self) -> tuple[StackedMLP, range]:
        network = self.critics.network
        return network, self.critics.long_horizon(range(network.members))

    def values(self, observations: Tensor) -> Tensor:
        """Every critic's value in reward units, [critics, batch]."""
        return self.returns.restore(self.critics(self.inputs(observations)))

    def log_probs(self, rollout: Rollout) -> Tensor:
        inputs = self.inputs(rollout.observations[:-1].flatten(0, 1))
        pieces = zip(chunks(inputs), chunks(rollout.actions.flatten(0, 1).T), strict=True)
        logs = [self.distribution.log_prob(*self.policy(x), actions)[0] for x, actions in pieces]
        return torch.cat(logs).view_as(rollout.steps.rewards)

    def rollout_values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Of each step's state and of the one it reached, [critics, T, N], from a single pass."""
        length, envs, _ = rollout.observations.shape
        everything = torch.cat([rollout.observations.flatten(0, 1), rollout.final_observations])
        values = self.values(everything)
        along, final = values[:, : length * envs].view(-1, length, envs), values[:, length * envs :]
        return along[:, :-1], rollout.reached(along, final)

    def estimate(
        self,
        rollout: Rollout,
        generator: torch.Generator | None = None,
        values: tuple[Tensor, Tensor] | None = None,
    ) -> Estimate:
        """Advantages and value targets. `values` are `rollout_values`, if already at hand."""
        now, after = values or self.rollout_values(rollout)
        gamma, unit = self.spec.gamma, self.returns.scale
        return self.critics.estimate(rollout.steps, now, after, gamma, unit, generator)


def _distribution(spec: ModelSpec) -> Distribution:
    if spec.action_choices:
        return Categorical(spec.action_choices)
    if spec.use_sde:
        width = spec.fcnet_hiddens[-1]
        return StateDependentGaussian(
            spec.action_size, spec.log_std_init, width, spec.sde_sample_freq
        )
    return Gaussian(spec.action_size, spec.log_std_init)
