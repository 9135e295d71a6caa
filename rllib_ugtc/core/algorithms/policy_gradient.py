"""The on-policy update: PPO, with A2C as its one-epoch, unclipped case."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.advantages.estimators import Estimate
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics, describe
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec


class _Step(NamedTuple):
    """What a minibatch step leaves behind for the diagnostics."""

    actor: list[Tensor]
    log_ratio: Tensor
    surrogate: Tensor


class PolicyGradient(Trainer):
    model: Model

    def __init__(self, model: Model, spec: UpdateSpec, parallel: DataParallel = ALONE) -> None:
        super().__init__(model, spec, parallel)
        self.chain: Chain | None = None
        optimized = self.flat
        if spec.chain:
            optimized, sampled = self._without_last(self.flat, model.critics)
            self.chain = Chain(model.critics.network, sampled, spec.chain, parallel)
        self.optimizer = Optimizer(spec.optimizer, optimized, spec.grad_clip)
        # A rounded forward pass would blur the ratios of a narrow policy, or narrow intervals.
        critics = Rounding.GRADIENTS if spec.kept_samples else Rounding.ALL
        self._actor_rounding = Rounding.GRADIENTS.allowed(spec.bfloat16)
        self._critic_rounding = critics.allowed(spec.bfloat16)
        # These stay in place from one update to the next, as `Graphed` needs.
        self._rates = self.flat.values.new_zeros(4)
        self._lr, self._low, self._high, self._entropy_coeff = self._rates
        self._inputs = self._columns = self.flat.values.new_zeros(0)
        self._take_step = Graphed(self._step)

    @torch.inference_mode()
    def update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        self._remember()
        model, spec, rollout = self.model, self.spec, rollout.to(self.device)
        generator = seeding.generator(spec.seed, seeding.Stream.UPDATE, iteration)

        # Normalisers move first, so that the networks end up trained for the ones they keep.
        # Advantages computed before these had a scale are in arbitrary units, and are redone.
        unscaled = iteration == 0 or model.returns.blank()
        observations = rollout.observations[:-1].flatten(0, 1)
        self._normalize(observations, rollout.running_returns.flatten())
        foretold = rollout.estimate
        if foretold is None or unscaled:
            foretold = model.estimate(rollout, generator)
        inputs, unit = model.inputs(observations), model.returns.scale

        estimate, values, figures = foretold, None, {}
        if self.chain:  # it moves first, and the actor follows the new sample
            targets = model.returns.standardize(foretold.targets).flatten(1)
            errors = (foretold.targets - foretold.values).flatten(1) / unit
            figures = self.chain.advance(inputs.T, targets, errors, rates.critic_lr, generator)
            values = model.rollout_values(rollout)
            estimate = model.estimate(rollout, generator, values)
        self._load(inputs, rollout, estimate, rates)
        orders = [torch.randperm(len(rollout), generator=generator) for _ in range(spec.num_epochs)]
        for order in torch.stack(orders).to(self.device, non_blocking=True):
            for minibatch in order.split(spec.minibatch_size or len(rollout)):
                last = self._take_step(minibatch)
        self._check_finite(iteration)
        model.critics.track(estimate)
        if self.evidence:
            now, after = values or model.rollout_values(rollout)
            now, after = (model.critics.long_horizon(each).mean(0) for each in (now, after))
            figures |= self._keep_evidence(rollout, now, after, iteration)

        return describe(
            model.critics,
            unit,
            replace(estimate, values=foretold.values, targets=foretold.targets),
            **figures,
            policy_loss=-last.surrogate,
            entropy=model.distribution.entropy(last.actor[-1][0], last.actor[-2][0]),
            approx_kl=(change := last.log_ratio.expm1()) - last.log_ratio,
            clip_fraction=(change.abs() > self._high - 1).float(),
        )

    def _load(self, inputs: Tensor, rollout: Rollout, estimate: Estimate, rates: Rates) -> None:
        assert rollout.log_probs is not None
        returns = self.model.returns
        advantages = estimate.advantages.flatten() / returns.scale
        if self.spec.normalize_advantages and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        rows = [
            advantages[None],
            rollout.log_probs.view(1, -1),
            rollout.actions.flatten(0, 1).T,
            returns.standardize(estimate.targets).flatten(1),
        ]
        if self.spec.split_ensemble:
            rows.append(self.model.critics.shares(estimate.values).flatten(1))
        self._rows = [len(row) for row in rows]
        if self._inputs.shape != inputs.T.shape:
            self._inputs = inputs.new_empty(inputs.T.shape)
            self._columns = inputs.new_empty(len(advantages), sum(self._rows))
            # A collective call is left out of graphs: it would tie the learners' captures together.
            self._take_step = Graphed(self._step, enabled=self.parallel.size == 1)
        self._inputs.copy_(inputs.T)
        self._columns.copy_(torch.cat(rows).T)
        clip = math.inf if rates.clip_param is None else rates.clip_param
        self._rates.copy_(torch.tensor([rates.lr, 1 - clip, 1 + clip, rates.entropy_coeff]))

    def _step(self, minibatch: Tensor) -> _Step:
        """One gradient step on the mean over the minibatch of

            -min(ratio * A, clip(ratio) * A) - entropy_coeff * H + vf_loss_coeff * sum (V - R)^2

        where the sum is over the critics, unless a chain moves them.
        """
        model, weight = self.model, 1 / len(minibatch)
        mine = self.parallel.share(minibatch)
        inputs = self._inputs.index_select(0, mine).T
        columns = self._columns.index_select(0, mine).T.contiguous()
        advantages, old_log_probs, actions, targets, *shares = columns.split_with_sizes(self._rows)

        actor = model.actor.trace(inputs)
        log_probs, backward = model.distribution.log_prob(actor[-1][0], actor[-2][0], actions)
        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        gain = ratio * advantages
        clipped = ratio.clamp_(self._low, self._high).mul_(advantages)
        at_log_probs = gain.masked_fill(gain > clipped, 0).mul_(-weight)
        at_outputs = backward(at_log_probs, self._entropy_coeff * -weight)
        model.actor.backward(actor, at_outputs[None], self._actor_rounding)

        if self.spec.chain is None:
            emphasis = 2 * self.spec.vf_loss_coeff * weight
            weights = shares[0][:, None] * emphasis if shares else emphasis
            model.critics.network.regress(inputs, targets, weights, self._critic_rounding)

        self.parallel.sum_(self.optimizer.flat.gradient)
        self.optimizer.step(self._lr)
        return _Step(actor, log_ratio, torch.minimum(gain, clipped))
