"""The on-policy update: PPO, with A2C as its one-epoch, unclipped case."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages import Estimate
from rllib_ugtc.core.chain import Chain
from rllib_ugtc.core.diagnostics import Diagnostics, describe
from rllib_ugtc.core.graphs import Graphed
from rllib_ugtc.core.intervals import Evidence
from rllib_ugtc.core.ledger import Bookkeeper
from rllib_ugtc.core.model import Model
from rllib_ugtc.core.networks import flatten
from rllib_ugtc.core.optimizers import Optimizer
from rllib_ugtc.core.rollout import Rollout
from rllib_ugtc.core.specs import Rates, UpdateSpec
from rllib_ugtc.core.team import ALONE, Team


class _Step(NamedTuple):
    """What a minibatch step leaves behind for the diagnostics."""

    actor: list[Tensor]
    log_ratio: Tensor
    surrogate: Tensor


class PolicyGradient(nn.Module):
    """Trains a model, on the device where it is. `state_dict()` is all that training adds to it."""

    def __init__(self, model: Model, spec: UpdateSpec, team: Team = ALONE) -> None:
        super().__init__()
        vars(self)["model"] = model  # not a submodule: its weights are saved apart
        self.model: Model
        self.spec, self.team = spec, team
        self.flat = flatten(model.parameters())
        self.chain: Chain | None = None
        optimized = self.flat
        if spec.chain:
            critics = sum(parameter.numel() for parameter in model.critics.parameters())
            optimized, sampled = self.flat.split(-critics)
            self.chain = Chain(model.critics.network, sampled, spec.chain, team)
        self.optimizer = Optimizer(spec.optimizer, optimized, spec.grad_clip)
        self.evidence: Evidence | None = None
        if spec.kept_samples:
            self.evidence = Evidence(model, spec.kept_samples).to(self.flat.values.device)
            self.bookkeeper = Bookkeeper(self.evidence.ledger, spec.total_envs)
            self.bookkeeper.to(self.flat.values.device)
        # These stay in place from one update to the next, as a CUDA graph needs.
        self._rates = self.flat.values.new_zeros(4)
        self._lr, self._low, self._high, self._entropy_coeff = self._rates
        self._inputs = self._columns = self.flat.values.new_zeros(0)
        self._take_step = Graphed(self._step)

    def update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        """Learn from one rollout. All randomness follows from the seed and `iteration`."""
        model, spec, device = self.model, self.spec, self.flat.values.device
        generator = seeding.generator(spec.seed, seeding.Stream.UPDATE, iteration)
        if device.type != "cpu":
            rollout = rollout.to(device)

        # Normalisers move first, so that the networks end up trained for the ones they keep.
        # Advantages computed before these had a scale are in arbitrary units, and are redone.
        unscaled = iteration == 0 or model.returns.blank()
        observations = rollout.observations[:-1].flatten(0, 1)
        model.observations.update(observations)
        model.returns.update(rollout.running_returns.flatten())
        estimate = rollout.estimate
        if estimate is None or unscaled:
            estimate = model.estimate(rollout, generator)
        inputs, before = model.inputs(observations), self.flat.values.clone()

        foretold, figures = estimate, {}
        if self.chain:
            targets = model.returns.standardize(estimate.targets).flatten(1)
            errors = (estimate.targets - estimate.values).flatten(1) / model.returns.scale
            figures = self.chain.advance(
                inputs.T, targets, errors, rates.critic_lr, iteration, generator
            )
        if self.chain or self.evidence:
            values = model.rollout_values(rollout)
            if self.chain:  # the actor follows the newly sampled critic
                estimate = model.estimate(rollout, generator, values)
            if self.evidence:
                now, after = (model.critics.long_horizon(v).mean(0) for v in values)
                self.bookkeeper.enter(model, rollout, now, after, iteration + 1)
                pool = self.evidence.pool
                pool.offer(model, observations, iteration + 1)
                figures |= {"pool_width": pool.width, "pool_effective_size": pool.effective_size}
        model.critics.track(estimate)

        self._load(inputs, rollout, estimate, rates)
        orders = [torch.randperm(len(rollout), generator=generator) for _ in range(spec.num_epochs)]
        for order in torch.stack(orders).to(device, non_blocking=True):
            for minibatch in order.split(spec.minibatch_size or len(rollout)):
                last = self._take_step(minibatch)
        if not math.isfinite(self.flat.values.sum()):
            self.flat.values.copy_(before)
            raise FloatingPointError(
                f"the loss became NaN or infinite in iteration {iteration + 1}, and the weights "
                "were left as they were before it; lower lr, or set grad_clip"
            )

        return describe(
            model,
            replace(estimate, values=foretold.values, targets=foretold.targets),
            **figures,
            policy_loss=-last.surrogate,
            entropy=model.distribution.entropy(last.actor[-1][0], last.actor[-2][0]),
            approx_kl=last.log_ratio.expm1() - last.log_ratio,
            clip_fraction=(last.log_ratio.expm1().abs() > self._high - 1).float(),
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
        self._rows = [len(row) for row in rows]
        if self._inputs.shape != inputs.T.shape:
            self._inputs = inputs.new_empty(inputs.T.shape)
            self._columns = inputs.new_empty(len(advantages), sum(self._rows))
            # A collective call is left out of graphs: it would tie the learners' captures together.
            self._take_step = Graphed(self._step, enabled=self.team.size == 1)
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
        mine = self.team.share(minibatch)
        inputs = self._inputs.index_select(0, mine).T
        columns = self._columns.index_select(0, mine).T.contiguous()
        advantages, old_log_probs, actions, targets = columns.split_with_sizes(self._rows)

        actor = model.actor.trace(inputs)
        log_probs, backward = model.distribution.log_prob(actor[-1][0], actor[-2][0], actions)
        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        gain = ratio * advantages
        clipped = ratio.clamp_(self._low, self._high).mul_(advantages)
        at_log_probs = gain.masked_fill(gain > clipped, 0).mul_(-weight)
        model.actor.backward(actor, backward(at_log_probs, self._entropy_coeff * -weight)[None])

        if self.spec.chain is None:
            network = model.critics.network
            critics = network.trace(inputs)
            errors = critics[-1].sub_(targets[:, None])
            network.backward(critics, errors.mul_(2 * self.spec.vf_loss_coeff * weight))

        self.team.sum_(self.optimizer.flat.gradient)
        self.optimizer.step(self._lr)
        return _Step(actor, log_ratio, torch.minimum(gain, clipped))
