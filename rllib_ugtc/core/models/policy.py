"""What every agent has: normalisers, an actor, and a distribution over actions."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.distributions.gaussian import Distribution
from rllib_ugtc.core.networks.mlp import StackedMLP, flatten
from rllib_ugtc.core.networks.normalizer import OBSERVATION_CLIP, Normalizer
from rllib_ugtc.core.specs import ModelSpec


class Policy(nn.Module):
    """Networks see standardised observations, and critics predict in the units of `returns`.

    A subclass adds critics. Those behind the agent's own value judge *points*: observations, or
    observations followed by actions.
    """

    def __init__(
        self, spec: ModelSpec, distribution: Distribution, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.spec = spec
        continuous = torch.tensor(spec.continuous_inputs)
        # The floor keeps a simulator's rounding noise from being blown up into a feature. Returns
        # have none, so that learning is the same at every reward scale.
        self.observations = Normalizer(continuous & spec.normalize_observations, floor=1e-8)
        self.returns = Normalizer(torch.tensor(spec.normalize_returns), centred=not spec.q)
        self.distribution = distribution
        sizes = (len(continuous), *spec.fcnet_hiddens, distribution.size)
        self.actor = StackedMLP(1, sizes, spec.fcnet_activation, 0.01, generator)

    def _seal(self) -> None:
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

    def value_networks(self) -> tuple[StackedMLP, range]:
        """The stack that judges points, and the members whose mean is the agent's value."""
        raise NotImplementedError

    def points(self, observations: Tensor, actions: Tensor | None = None) -> Tensor:
        """[batch, features]. Actions, where they count, default to the most likely ones."""
        return observations

    def critic_inputs(self, points: Tensor) -> Tensor:
        return self.inputs(points)

    def value(self, points: Tensor) -> Tensor:
        """In reward units, [batch]."""
        network, members = self.value_networks()
        return self.returns.restore(network(self.critic_inputs(points))[members.start :, 0].mean(0))
