"""The actor, the critics and the normalisers: everything that a trained agent consists of."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages import Estimate
from rllib_ugtc.core.critics import Critics, GatedCritics
from rllib_ugtc.core.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    StateDependentGaussian,
)
from rllib_ugtc.core.networks import StackedMLP, chunks, flatten
from rllib_ugtc.core.normalizer import OBSERVATION_CLIP, Normalizer
from rllib_ugtc.core.rollout import Rollout
from rllib_ugtc.core.specs import ModelSpec


class Model(nn.Module):
    """Networks see standardised observations, and the critics predict standardised returns."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        continuous = torch.tensor(spec.continuous_inputs)
        # The floor keeps a simulator's rounding noise from being blown up into a feature. Returns
        # have none, so that learning is the same at every reward scale.
        self.observations = Normalizer(continuous & spec.normalize_observations, floor=1e-8)
        self.returns = Normalizer(torch.tensor(spec.normalize_returns))

        generator = seeding.generator(spec.seed, seeding.Stream.WEIGHTS)
        inputs, activation = len(continuous), spec.fcnet_activation
        self.distribution = _distribution(spec)
        sizes = (inputs, *spec.fcnet_hiddens, self.distribution.size)
        self.actor = StackedMLP(1, sizes, activation, 0.01, generator)
        self.critics = (
            GatedCritics(inputs, activation, spec.ugtc, generator)
            if spec.ugtc
            else Critics(inputs, spec.fcnet_hiddens, activation, spec.lambda_, generator)
        )
        self.requires_grad_(False)
        # Laid out as a trainer's are, so that every copy rounds alike and acts alike.
        flatten(self.parameters())

    def inputs(self, observations: Tensor) -> Tensor:
        """Raw [batch, features] to what the networks read, [features, batch]."""
        normalizer = self.observations
        if normalizer.enabled:
            standardized = normalizer.standardize(observations)
            observations = standardized.clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return observations.T

    def policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's outputs and its last hidden layer, which together fix the distribution."""
        trace = self.actor.trace(inputs)
        return trace[-1][0], trace[-2][0]

    def act(self, observations: Tensor, noise: Tensor | None = None) -> Tensor:
        """Actions [batch, dimensions]: drawn with `noise`, or without it the most likely ones."""
        outputs, latent = self.policy(self.inputs(observations))
        if noise is None:
            return self.distribution.mode(outputs).T
        return self.distribution.sample(outputs, latent, noise).T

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
        return along[:, :-1], along[:, 1:].mT.masked_scatter(rollout.steps.truncated.T, final).mT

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
