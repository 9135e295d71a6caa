"""The order of an on-policy update, whoever trains the actor."""

from dataclasses import replace

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics, describe
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.critic_model import StateValues
from rllib_ugtc.core.networks.encoder import encode
from rllib_ugtc.core.specs import Rates


class OnPolicy(Trainer):
    """Normalisers, then any chain, then the optimiser. A subclass takes those last two steps."""

    model: StateValues

    def _update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        return self._learn(rollout, rates, iteration)[1]

    def _learn(
        self, rollout: Rollout, rates: Rates, iteration: int
    ) -> tuple[AdvantageEstimate, Diagnostics]:
        """Also gives the actor's estimate: under a chain, that of the new sample."""
        model, rollout = self.model, rollout.to(self.device)
        generator = seeding.generator(self.spec.seed, seeding.Stream.UPDATE, iteration)

        # Normalisers move first, so that the networks end up trained for the ones they keep.
        # Advantages computed before these had a scale are in arbitrary units, and are redone.
        unscaled = iteration == 0 or model.returns.blank()
        observations = rollout.observations[:-1].flatten(0, 1)
        self._normalize(observations, rollout.running_returns.flatten())
        prior = rollout.estimate
        if prior is None or unscaled:
            prior = model.estimate(rollout, generator)
        inputs, unit = model.inputs(observations), model.returns.scale

        estimate, values, figures = prior, None, {}
        if self.spec.chain:
            targets = model.returns.standardize(prior.targets).flatten(1)
            errors = (prior.targets - prior.values).flatten(1) / unit
            features = encode(model.encoder, inputs).T
            figures = self._sample_critics(features, targets, errors, rates.critic_lr, generator)
            values = model.rollout_values(rollout)
            estimate = model.estimate(rollout, generator, values)
        figures |= self._optimize(inputs, rollout, estimate, rates, generator)
        self._share_buffers()
        self._check_finite(iteration)
        model.critics.track(estimate)
        if self.evidence:
            now, after = values or model.rollout_values(rollout)
            now, after = (model.critics.long_horizon(each).mean(0) for each in (now, after))
            figures |= self._keep_evidence(rollout, now, after, iteration)
        foreseen = replace(estimate, values=prior.values, targets=prior.targets)
        return estimate, describe(model.critics, unit, foreseen, **figures)

    def _sample_critics(
        self,
        features: Tensor,
        targets: Tensor,
        errors: Tensor,
        lr: float,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        """As `Chain.advance`."""
        raise NotImplementedError

    def _optimize(
        self,
        inputs: Tensor,
        rollout: Rollout,
        estimate: AdvantageEstimate,
        rates: Rates,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        """Take the gradient steps, and give their diagnostics."""
        raise NotImplementedError
