"""The off-policy update: SAC, and TD3 with DDPG as its special case."""

import copy
import math

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.advantages.estimators import Estimate, ensemble_disagreement
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics, describe
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.replay_advantages import ReplayAdvantages
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.data.replay import Replay
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.distributions.squashed import SquashedGaussian
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.mlp import flatten
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec

ROUND = 16  # updates whose data are drawn, and whose advantages are estimated, together
EPSILON = 1e-8


class OffPolicy(Trainer):
    """A batch is [numbers, steps]: inputs, actions, next inputs, the reward, and the discount."""

    model: QModel
    seen: Tensor  # env steps; on the CPU
    sac: SquashedGaussian | None

    def __init__(self, model: QModel, spec: UpdateSpec, parallel: DataParallel = ALONE) -> None:
        super().__init__(model, spec, parallel)
        assert spec.replay and spec.minibatch_size
        self.settings, self.batch_size = spec.replay, spec.minibatch_size
        features, actions = model.features, model.distribution.dimensions
        self.widths = [features + actions, features, 1, 1]
        self.replay = Replay(
            self.settings.replay_capacity, spec.total_envs, features, actions, self.device
        )

        rest, self.advisor = self.flat, None
        if model.critics:
            rest, own = self._without_last(rest, model.critics)
            self.advisor = ReplayAdvantages(model.critics, own, spec, parallel)
        actor, q = self._without_last(rest, model.q)
        self.actor_optimizer = Optimizer(spec.optimizer, actor, spec.grad_clip, EPSILON)
        self.q_updater: Chain | Optimizer = (
            Chain(model.q, q, spec.chain, parallel)
            if spec.chain
            else Optimizer(spec.optimizer, q, spec.grad_clip, EPSILON)
        )

        # SAC looks ahead with its own actor, and climbs the lowest Q. TD3 has a target actor too,
        # and climbs the first Q.
        stochastic = isinstance(model.distribution, SquashedGaussian)
        vars(self)["sac"] = model.distribution if stochastic else None  # saved with the model
        self.target_q = copy.deepcopy(model.q)
        self.target_actor = None if self.sac else copy.deepcopy(model.actor)
        self._targets = [(flatten(self.target_q.parameters()).values, q.values)]
        if self.target_actor:
            self._targets.append((flatten(self.target_actor.parameters()).values, actor.values))
        self._q, self._target_q = (q.parts(self.batch_size) for q in (model.q, self.target_q))
        self._climbed = self._q if self.sac else [model.q.member(0)]

        self.register_buffer("seen", torch.tensor(0))
        self._lr = self.flat.values.new_zeros(())
        self._rounding = Rounding.ALL.allowed(spec.bfloat16)
        graphed = parallel.size == 1
        self._find_targets = Graphed(self._bellman_targets, graphed)
        self._take_q_step = Graphed(self._q_step, graphed)
        self._take_actor_step = Graphed(self._actor_step, graphed)

    @torch.inference_mode()
    def update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        self._remember()
        model, settings = self.model, self.settings
        rollout = rollout.to(self.device)
        self.replay.add(rollout)
        self._normalize(rollout.observations[:-1].flatten(0, 1), rollout.steps.rewards.flatten())

        warm_up = model.q_spec.num_steps_sampled_before_learning_starts
        before, after = int(self.seen), int(self.seen.add_(len(rollout)))
        first, stop = (
            math.floor(max(steps - warm_up, 0) * settings.updates_per_step)
            for steps in (before, after)
        )
        model.distribution.warming_up.fill_(after < warm_up)
        # UGTC has a stream of its own, so that the backbone draws the same numbers without it.
        streams = [
            seeding.generator(self.spec.seed, seeding.Stream.UPDATE, iteration, n) for n in (0, 1)
        ]
        self._lr.fill_(rates.lr)
        figures: dict[str, Tensor] = {}
        estimate = None
        for start in range(first, stop, ROUND):
            updates = range(start, min(start + ROUND, stop))
            estimate = self._round(updates, rates, figures, *streams) or estimate
        self._check_finite(iteration)
        if model.critics and estimate:
            model.critics.track(estimate)
        if self.evidence and stop:
            figures |= self._keep_evidence(
                rollout, *self._rollout_values(rollout, streams[0]), iteration
            )
        if self.sac:
            figures["alpha"] = self.sac.log_alpha.exp()
        return describe(model.critics, model.returns.scale, estimate, **figures)

    def _round(
        self,
        updates: range,
        rates: Rates,
        figures: dict[str, Tensor],
        generator: torch.Generator,
        ugtc_generator: torch.Generator,
    ) -> Estimate | None:
        batches, noises, subsets = self.draw(len(updates), generator)
        acting = [i for i, n in enumerate(updates, 0) if (n + 1) % self.settings.policy_delay == 0]
        advice, estimate = [batches.new_empty(0)] * len(acting), None
        if self.advisor and acting:
            each = max(self.batch_size // 4, 1)
            columns, estimate = self.advisor.advise(
                self.model, self.replay, each * len(acting), rates, ugtc_generator
            )
            if self.settings.advantage_weight:
                advice = list(columns.split(each, 1))
        if isinstance(self.q_updater, Chain):  # it moves first; the actor follows the new sample
            figures |= self._sample_q(self.q_updater, batches, noises, subsets, rates, generator)
        for index, (batch, noise, subset) in enumerate(zip(batches, noises, subsets, strict=True)):
            if isinstance(self.q_updater, Optimizer):
                figures["qf_loss"] = self._take_q_step(batch, noise[0], subset)
            if index in acting:
                step = self._take_actor_step(batch, noise[1], advice[acting.index(index)])
                figures["q_mean"], figures["entropy"] = step
        if not self.sac:
            figures.pop("entropy", None)
        return estimate

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """For each of `count` updates: a batch, noise [2, dimensions, steps] for the next action
        and for the actor's own, and the Q networks whose minimum is the target."""
        model, size = self.model, self.batch_size
        sample = self.replay.transitions((count * size,), generator)
        rows = [
            model.inputs(sample.observations),
            sample.actions.T,
            model.inputs(sample.next_observations),
            model.returns.standardize(sample.steps.rewards)[None],
            model.spec.gamma * ~sample.steps.terminated[None],
        ]
        batches = torch.cat(rows).view(-1, count, size).transpose(0, 1).contiguous()
        noises = torch.randn(count, 2, model.distribution.dimensions, size, generator=generator)
        order = torch.rand(count, model.q.members, generator=generator).argsort(1)
        subsets = order[:, : self.settings.q_subset].to(self.device, non_blocking=True)
        return batches, noises.to(self.device, non_blocking=True), subsets

    def _bellman_targets(
        self, batch: Tensor, noise: Tensor, subset: Tensor
    ) -> tuple[Tensor, Tensor]:
        """r + gamma * (min Q'(s', a') - alpha * log pi(a' | s')), and every Q'(s', a')."""
        _, next_inputs, rewards, discounts = batch.split_with_sizes(self.widths)
        outputs = (self.target_actor or self.model.actor).trace(next_inputs, self._rounding)[-1][0]
        actions, log_probs, _ = self.model.distribution.draw(outputs, noise)
        if not self.sac:
            limit = self.settings.target_noise_clip
            smoothing = (noise * self.settings.target_noise).clamp_(-limit, limit)
            actions = actions.add_(smoothing).clamp_(-1, 1)
        pairs = torch.cat([next_inputs, actions])
        values = torch.cat([part.trace(pairs, self._rounding)[-1][:, 0] for part in self._target_q])
        ahead = values.index_select(0, subset).amin(0)
        if self.sac:
            ahead.addcmul_(self.sac.log_alpha.exp(), log_probs, value=-1)
        return torch.addcmul(rewards, discounts, ahead), values

    def _q_step(self, batch: Tensor, noise: Tensor, subset: Tensor) -> Tensor:
        assert isinstance(self.q_updater, Optimizer)
        batch, noise = self.parallel.share(batch), self.parallel.share(noise)
        targets, _ = self._bellman_targets(batch, noise, subset)
        weight = (1 if self.sac else 2) / self.batch_size  # SAC's loss carries a half
        pairs = batch[: self.widths[0]]
        errors = torch.cat([q.regress(pairs, targets, weight, self._rounding) for q in self._q])
        self.parallel.sum_(self.q_updater.flat.gradient)
        self.q_updater.step(self._lr)
        return errors.square()

    def _sample_q(
        self,
        chain: Chain,
        batches: Tensor,
        noises: Tensor,
        subsets: Tensor,
        rates: Rates,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        found = map(self._find_targets, batches, noises[:, 0], subsets, strict=False)
        table = torch.cat([torch.cat(pair) for pair in found], 1)  # a call reuses the last's memory
        targets, ahead = table[:1], table[1:]
        inputs = batches[:, : self.widths[0]].mT.flatten(0, 1)
        errors = targets[:, : self.batch_size] - self.model.q(batches[0, : self.widths[0]])[:, 0]
        weights = None
        if sharpness := self.settings.backup_sharpness:
            weights = backup_weights(ahead, sharpness)
        targets = targets.expand(self.model.q.members, -1)
        figures = chain.advance(inputs, targets, errors, rates.critic_lr, generator, weights)
        return figures | {"qf_loss": errors.square()}

    def _actor_step(self, batch: Tensor, noise: Tensor, advice: Tensor) -> tuple[Tensor, Tensor]:
        """One step on mean(alpha * log pi(a | s) - Q(s, a)), for the actor's own a, and under UGTC
        on -eta * mean|Q| * mean(max(A, 0) * log pi(a | s)) too, for stored a. Targets follow."""
        model, weight, rounding = self.model, 1 / self.batch_size, self._rounding
        inputs, noise = self.parallel.share(batch)[: model.features], self.parallel.share(noise)
        count, advised = inputs.shape[1], self.parallel.share(advice)
        both = torch.cat([inputs, advised[: model.features]], 1) if len(advice) else inputs
        actor = model.actor.trace(both, rounding)
        outputs = actor[-1][0]
        actions, log_probs, backward = model.distribution.draw(outputs[:, :count], noise)

        pairs = torch.cat([inputs, actions])
        traces = [part.trace(pairs, rounding) for part in self._climbed]
        values = torch.cat([trace[-1] for trace in traces])
        lowest, which = values.min(0, keepdim=True)
        at_values = torch.zeros_like(values).scatter_(0, which, -weight).chunk(len(traces))
        each = zip(self._climbed, traces, at_values, strict=True)
        slopes = [q.input_gradient(trace, at, model.features, rounding) for q, trace, at in each]
        alpha = self.sac.log_alpha.exp() if self.sac else self._lr.new_zeros(())
        at_outputs = backward(sum(slopes[1:], slopes[0]), alpha * weight)
        if len(advice):
            size = lowest.abs().sum() * weight
            self.parallel.sum_(size)
            pull = advised[-1] * (size * (-self.settings.advantage_weight / advice.shape[1]))
            toward = model.distribution.toward(outputs[:, count:], advised[model.features : -1])
            at_outputs = torch.cat([at_outputs, toward * pull], 1)
        model.actor.backward(actor, at_outputs[None], rounding)
        if self.sac:  # alpha rises while the entropy is below its target
            target = self.settings.target_entropy
            shortfall = log_probs + (-self.sac.dimensions if target is None else target)
            torch.mul(shortfall.sum(), -weight, out=self.sac.log_alpha.grad)

        self.parallel.sum_(self.actor_optimizer.flat.gradient)
        self.actor_optimizer.step(self._lr)
        for target_values, values in self._targets:
            target_values.lerp_(values, self.settings.tau)
        return model.returns.restore(lowest), -log_probs

    def _rollout_values(
        self, rollout: Rollout, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Q of each step, and of the next one; where none is known, of the likeliest action."""
        model, observations = self.model, rollout.observations
        taken = model.points(observations[:-1].flatten(0, 1), rollout.actions.flatten(0, 1))
        open_ends = model.points(torch.cat([observations[-1], rollout.final_observations]))
        values, cells = (
            model.value(torch.cat([taken, open_ends])),
            math.prod(observations.shape[:2]),
        )
        along = values[:cells].view(observations.shape[:2])
        finals, gamma = values[cells:], model.spec.gamma
        if self.sac and gamma < 1 and len(finals):  # the ledger counts rewards, and no entropy
            outputs, _ = model.policy(model.inputs(observations.flatten(0, 1)))
            noise = torch.randn(self.sac.dimensions, cells, generator=generator).to(self.device)
            bonus = -self.sac.draw(outputs, noise)[1].mean() * self.sac.log_alpha.exp()
            finals = finals - model.returns.scale * bonus * gamma / (1 - gamma)
        return along[:-1], rollout.reached(along, finals)


def backup_weights(values: Tensor, sharpness: float) -> Tensor:
    """SUNRISE (Lee et al., 2021): from 1 where the targets [networks, n] agree, down to a half."""
    return torch.sigmoid(-sharpness * ensemble_disagreement(values)) + 0.5
