"""The on-policy agent: an actor and critics of states' values, behind one encoder if any."""

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.distributions.categorical import Categorical
from rllib_ugtc.core.distributions.gaussian import Gaussian, StateDependentGaussian
from rllib_ugtc.core.models.critic_model import StateValues
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.core.networks.protocol import chunks
from rllib_ugtc.core.specs import ModelSpec

# The first that suits a spec is taken.
DISTRIBUTIONS = (Categorical, StateDependentGaussian, Gaussian)


class Model(Policy, StateValues):
    def __init__(self, spec: ModelSpec) -> None:
        generator = seeding.generator(spec.seed, seeding.Stream.WEIGHTS)
        distribution = next(filter(None, (kind.suiting(spec) for kind in DISTRIBUTIONS)))
        super().__init__(spec, distribution, generator)
        self._add_critics(generator)

    def log_probs(self, rollout: Rollout) -> Tensor:
        inputs = self.inputs(rollout.observations[:-1].flatten(0, 1))
        pieces = zip(chunks(inputs), chunks(rollout.actions.flatten(0, 1).T), strict=True)
        logs = [self.distribution.log_prob(*self.policy(x), actions)[0] for x, actions in pieces]
        return torch.cat(logs).view_as(rollout.steps.rewards)
