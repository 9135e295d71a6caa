"""The critics' share of an on-policy update, for an actor that is trained elsewhere."""

import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.data_parallel import ALONE
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.algorithms.on_policy import OnPolicy
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trainer import critic_updater
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals.beliefs import Evidence
from rllib_ugtc.core.intervals.return_table import Bookkeeper
from rllib_ugtc.core.models.critic_model import CriticModel
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec


class CriticUpdate(OnPolicy):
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
        self._normalize.enabled = False  # each length of rollout would need its own tape

    @torch.inference_mode()
    def learn(self, rollout: Rollout, rates: Rates) -> tuple[AdvantageEstimate, Diagnostics]:
        """Also gives the estimate for the actor: under a chain, that of the new sample."""
        self._remember()
        if self.evidence and not self.iterations:  # what came with loaded weights is of another run
            self.evidence.clear()
        result = self._learn(rollout, rates, int(self.iterations))
        self.iterations += 1
        return result

    def _sample_critics(
        self,
        features: Tensor,
        targets: Tensor,
        errors: Tensor,
        lr: float,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        assert isinstance(self.updater, Chain)
        rows = self._minibatches(len(features), 1, generator).flatten()
        return self.updater.advance(features[rows], targets[:, rows], errors, lr, generator)

    def _optimize(
        self,
        inputs: Tensor,
        rollout: Rollout,
        estimate: AdvantageEstimate,
        rates: Rates,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        if self.spec.chain:
            return {}
        targets = self.model.returns.standardize(estimate.targets).flatten(1)
        parted = self.spec.split_ensemble
        weights = self.model.critics.shares(estimate.values) if parted else torch.ones_like(targets)
        rows = torch.cat([inputs, targets, weights.flatten(1)]).T.contiguous()
        step_size = torch.tensor(rates.lr)
        for minibatch in self._minibatches(len(rows), self.spec.num_epochs, generator):
            self._take_step(rows.index_select(0, minibatch), step_size)
        return {}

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
