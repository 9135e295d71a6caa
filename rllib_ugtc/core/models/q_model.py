"""The off-policy agent: an actor, Q networks and, under UGTC, critics of states' values."""

import math

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages.critics import GatedCritics
from rllib_ugtc.core.advantages.estimators import ensemble_disagreement
from rllib_ugtc.core.distributions.squashed import Bounded, Deterministic, SquashedGaussian
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.core.networks.encoder import Encoder, behind
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.specs import ModelSpec


class QModel(Policy):
    """Values are in units of the rewards' root mean square. UGTC's critics read the features
    of the Q networks' encoder, and do not train it."""

    distribution: Bounded

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.q
        q, actions = spec.q, spec.action_size
        generator = seeding.generator(spec.seed, seeding.Stream.WEIGHTS)
        warming_up = q.num_steps_sampled_before_learning_starts > 0
        distribution = (
            SquashedGaussian(actions, warming_up, q.initial_alpha)
            if q.stochastic
            else Deterministic(actions, warming_up, q.exploration_noise, q.advantage_width)
        )
        super().__init__(spec, distribution, generator)
        self.q_spec, features = q, self.encoded_size
        self.q_encoder: Encoder | None = spec.build_encoder(1) if spec.build_encoder else None
        sizes = (features + actions, *spec.fcnet_hiddens, 1)
        self.q = StackedMLP(q.num_q_networks, sizes, spec.fcnet_activation, 1.0, generator)
        self.critics: GatedCritics | None = None
        if spec.ugtc:
            self.critics = GatedCritics(features, spec.fcnet_activation, spec.ugtc, generator)
        self._seal()

    def act(self, observations: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is not None and self.q_spec.optimism:
            shift = self._optimistic_shift(self.inputs(observations))
            noise = torch.where(self.distribution.warming_up, noise, noise + shift)
        return super().act(observations, noise)

    def _optimistic_shift(self, inputs: Tensor) -> Tensor:
        """OAC (Ciosek et al., 2019): the move of the noise, within a KL divergence of
        `optimism_kl`, that most raises the upper bound mean(Q) + optimism * std(Q)."""
        outputs, _ = self.policy(inputs)
        pairs, count = torch.cat([inputs, self.distribution.mode(outputs)]), self.q.members
        values, _, pullback = behind(self.q_encoder, self.q).forward(pairs)
        at_spread = (values - values.mean(0)) / (
            (count - 1) * ensemble_disagreement(values) + 1e-12
        )
        at_values = 1 / count + self.q_spec.optimism * at_spread
        at_actions = pullback(at_values, self.features)
        assert at_actions is not None
        slope = self.distribution.uphill(outputs, at_actions)
        return slope * math.sqrt(2 * self.q_spec.optimism_kl) / (slope.norm(dim=0) + 1e-12)

    @property
    def value_encoder(self) -> Encoder | None:
        return self.q_encoder

    def value_networks(self) -> tuple[StackedMLP, range]:
        return self.q, range(self.q.members)

    def points(self, observations: Tensor, actions: Tensor | None = None) -> Tensor:
        actions = self.act(observations) if actions is None else actions
        return torch.cat([self.observations.raw(observations), actions], 1)

    def critic_inputs(self, points: Tensor) -> Tensor:
        observations, actions = points[:, : self.features], points[:, self.features :]
        return torch.cat([self.inputs(observations), actions.T.float()])
