"""What every model has: normalisers, and critics behind its value."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.networks.encoder import Encoder, encode, trained_parameters
from rllib_ugtc.core.networks.flat import flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.networks.normalizer import Normalizer, ObservationNormalizer
from rllib_ugtc.core.specs import ModelSpec


class ValueModel(nn.Module):
    """Networks see standardised observations, and critics predict in the units of `returns`.

    The critics behind the value read *points*: raw observations, or these followed by actions.
    """

    encoder: Encoder | None

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.features = spec, len(spec.continuous_inputs)
        self.point_size = self.features + (spec.action_size if spec.q else 0)
        active = torch.tensor(spec.continuous_inputs) & spec.normalize_observations
        self.observations = ObservationNormalizer(active, spec.observation_outliers)
        self.returns = Normalizer(torch.tensor(spec.normalize_returns), centred=not spec.q)
        self.encoder = spec.build_encoder(0) if spec.build_encoder else None
        self.encoded_size = self.encoder.size if self.encoder else self.features

    def _seal(self) -> None:
        # Laid out as a trainer's are, so that every copy rounds alike and acts alike.
        flatten(trained_parameters(self))
        for part in self.children():
            if not isinstance(part, Encoder):
                part.requires_grad_(False)

    def inputs(self, observations: Tensor) -> Tensor:
        """Raw [batch, features] to what the networks read, [features, batch]."""
        return self.observations.forward(observations).T

    @property
    def value_encoder(self) -> Encoder | None:
        return self.encoder

    def value_networks(self) -> tuple[StackedMLP, range]:
        """The stack behind `value_encoder`, and the members whose mean is the value."""
        raise NotImplementedError

    def points(self, observations: Tensor, actions: Tensor | None = None) -> Tensor:
        """[batch, point_size]. Actions, where they count, default to the most likely ones."""
        return self.observations.raw(observations)

    def critic_inputs(self, points: Tensor) -> Tensor:
        return self.inputs(points)

    def value(self, points: Tensor) -> Tensor:
        """In reward units, [batch]."""
        network, members = self.value_networks()
        outputs = network.predict(encode(self.value_encoder, self.critic_inputs(points)))
        return self.returns.restore(outputs[members.start :, 0].mean(0))
