"""The critics' share of an on-policy update, for an actor that is trained elsewhere."""

from dataclasses import replace

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.data_parallel import ALONE
from rllib_ugtc.core.advantages.estimators import Estimate
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics, describe
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trainer import Trainer, critic_updater
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals.beliefs import Evidence
from rllib_ugtc.core.intervals.return_table import Bookkeeper
from rllib_ugtc.core.models.critic_model import CriticModel
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec


class CriticUpdate(Trainer):
    """`PolicyGradient` without the actor. Its rollouts may differ in length."""

    model: CriticModel
    iterations: Tensor

    def __init__(self, model: CriticModel, spec: UpdateSpec, evidence: Evidence | None) -> None:
        """It adds to `evidence`, which a method with value intervals must give."""
        super().__init__(model, spec, ALONE)
        if evidence:
            self.evidence = evidence
            self.bookkeeper = Bookkeeper(evidence.ledger, spec.total_envs, model.features)
        self.updater = critic_updater(model.critics.network, self.flat, spec, ALONE)
        self.register_buffer("iterations", torch.zeros((), dtype=torch.int64))
        self._take_step = self._graphed(self._step)

    @torch.inference_mode()
    def learn(self, rollout: Rollout, rates: Rates) -> tuple[Estimate, Diagnostics]:
        """Also gives the estimate for the actor: under a chain, that of the new sample."""
        self._remember()
        model, iteration = self.model, int(self.iterations)
        generator = seeding.generator(self.spec.seed, seeding.Stream.UPDATE, iteration)

        # Advantages computed before the returns had a scale are in arbitrary units, and are redone.
        unscaled = iteration == 0 or model.returns.blank()
        observations = rollout.observations[:-1].flatten(0, 1)
        self._update_normalizers(observations, rollout.running_returns.flatten())
        prior = rollout.estimate
        if prior is None or unscaled:
            prior = model.estimate(rollout, generator)
        inputs, unit = model.inputs(observations), model.returns.scale
        targets = model.returns.standardize(prior.targets).flatten(1)

        estimate, values, figures = prior, None, {}
        if isinstance(self.updater, Chain):
            errors = (prior.targets - prior.values).flatten(1) / unit
            rows = self._minibatches(len(rollout), 1, generator).flatten()
            figures = self.updater.advance(
                inputs.T[rows], targets[:, rows], errors, rates.critic_lr, generator
            )
            values = model.rollout_values(rollout)
            estimate = model.estimate(rollout, generator, values)
        else:
            parted = self.spec.split_ensemble
            weights = model.critics.shares(prior.values) if parted else torch.ones_like(targets)
            self._fit(torch.cat([inputs, targets, weights.flatten(1)]).T, rates.lr, generator)
        self._check_finite(iteration)
        model.critics.track(estimate)
        if self.evidence:
            if iteration == 0:  # what came with loaded weights is of another run
                self.evidence.clear()
            now, after = values or model.rollout_values(rollout)
            now, after = (model.critics.long_horizon(each).mean(0) for each in (now, after))
            figures |= self._keep_evidence(rollout, now, after, iteration)
        self.iterations += 1
        judged = replace(estimate, values=prior.values, targets=prior.targets)
        return estimate, describe(model.critics, unit, judged, **figures)

    def _fit(self, rows: Tensor, lr: float, generator: torch.Generator) -> None:
        rows, step_size = rows.contiguous(), torch.tensor(lr)
        for minibatch in self._minibatches(len(rows), self.spec.num_epochs, generator):
            self._take_step(rows.index_select(0, minibatch), step_size)

    def _minibatches(self, count: int, epochs: int, generator: torch.Generator) -> Tensor:
        """Indices [steps, size]. As in RLlib, an epoch's last minibatch is filled from the next:
        a shorter one would need a new tape for each length of rollout."""
        size = self.spec.minibatch_size or count
        total = -(-epochs * count // size) * size
        orders = [torch.randperm(count, generator=generator) for _ in range(0, total, count)]
        return torch.cat(orders)[:total].view(-1, size)

    def _step(self, rows: Tensor, lr: Tensor) -> None:
        """One gradient step on the sum of the critics' mean squared errors, halved."""
        assert isinstance(self.updater, Optimizer)
        network = self.model.critics.network
        inputs, targets, weights = rows.T.split([network.sizes[0], *[network.members] * 2])
        network.regress(inputs, targets, weights[:, None] / len(rows))
        self.updater.step(lr)
