"""Critics of states' values, and the advantages that follow from them."""

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages.critics import Critics, GatedCritics
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.value_model import ValueModel
from rllib_ugtc.core.networks.encoder import encode
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.specs import ModelSpec


class StateValues(ValueModel):
    """A subclass's constructor ends with `_add_critics`."""

    def _add_critics(self, generator: torch.Generator) -> None:
        spec, inputs, activation = self.spec, self.encoded_size, self.spec.fcnet_activation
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
        return self.returns.restore(self.critics(encode(self.encoder, self.inputs(observations))))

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
    ) -> AdvantageEstimate:
        """Advantages and value targets. `values` are `rollout_values`, if already at hand."""
        now, after = values or self.rollout_values(rollout)
        gamma, unit = self.spec.gamma, self.returns.scale
        return self.critics.estimate(rollout.steps, now, after, gamma, unit, generator)


class CriticModel(StateValues):
    """The critics alone, for an actor that lives elsewhere."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._add_critics(seeding.generator(spec.seed, seeding.Stream.WEIGHTS))
