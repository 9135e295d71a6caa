"""A model that acts: an actor, and a distribution over actions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.distributions.base import Distribution
from rllib_ugtc.core.models.value_model import ValueModel
from rllib_ugtc.core.networks.encoder import encode
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.specs import ModelSpec


class Policy(ValueModel):
    """A subclass adds the critics."""

    def __init__(
        self, spec: ModelSpec, distribution: Distribution, generator: torch.Generator
    ) -> None:
        super().__init__(spec)
        self.distribution = distribution
        sizes = (self.encoded_size, *spec.fcnet_hiddens, distribution.size)
        self.actor = StackedMLP(1, sizes, spec.fcnet_activation, 0.01, generator)
        self._graphs: dict[tuple[str, int], Graphed[Any]] = {}

    def policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's outputs and its last hidden layer, which together fix the distribution."""
        outputs, latent, _ = self.actor.forward(encode(self.encoder, inputs))
        return outputs[0], latent[0]

    def act(self, observations: Tensor, noise: Tensor | None = None) -> Tensor:
        """Actions [batch, dimensions]: drawn with `noise`, or without it the most likely ones."""
        outputs, latent = self.policy(self.inputs(observations))
        if noise is None:
            return self.distribution.mode(outputs).T
        return self.distribution.sample(outputs, latent, noise).T

    def acting(self) -> Callable[..., Tensor]:
        """`act`, for many calls in a row. Each overwrites the result of the one before."""
        return self._graphed(self.act)

    def _graphed[Result](self, method: Callable[..., Result]) -> Graphed[Result]:
        key = method.__name__, self.actor.layers[0][0].data_ptr()  # a trainer moves the weights
        if key not in self._graphs:
            self._graphs[key] = Graphed(method, enabled=self.encoder is None)
        return self._graphs[key]
