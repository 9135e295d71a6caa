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
        with torch.inference_mode():
            logs = self._graphed(self._log_probs)(rollout.observations[:-1], rollout.actions)
        return logs.view_as(rollout.steps.rewards).clone()

    def _log_probs(self, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = self.inputs(observations.flatten(0, 1))
        pieces = zip(chunks(inputs), chunks(actions.flatten(0, 1).T), strict=True)
        return torch.cat([self.distribution.log_prob(*self.policy(x), a)[0] for x, a in pieces])
