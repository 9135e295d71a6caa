"""The replay loop of the off-policy backbones. Each is a subclass that fills in its objective."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics, describe
from rllib_ugtc.core.algorithms.losses import backup_weights
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.q_head import EPSILON, QHead
from rllib_ugtc.core.algorithms.replay_advantages import ReplayAdvantages
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.data.replay import Replay
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.encoder import behind
from rllib_ugtc.core.networks.protocol import Network
from rllib_ugtc.core.specs import Rates, UpdateSpec

ROUND = 16  # updates whose data are drawn, and whose advantages are estimated, together


class OffPolicy(Trainer):
    """A batch is [numbers, steps]: inputs, actions, next inputs, the reward, and the discount."""

    model: QModel
    seen: Tensor  # env steps; on the CPU
    q_loss_weight: int  # the Q networks' loss is this times half their mean squared error

    def __init__(self, model: QModel, spec: UpdateSpec, parallel: DataParallel = ALONE) -> None:
        super().__init__(model, spec, parallel)
        assert spec.replay and spec.minibatch_size
        self.settings, self.batch_size = spec.replay, spec.minibatch_size
        features, actions = model.features, model.distribution.dimensions
        self.widths = [features + actions, features, 1, 1]
        # The budget is rounded up to whole rollouts, so a little more comes.
        expected = spec.steps and spec.steps + spec.rollout_steps
        capacity = self.settings.replay_capacity
        self.replay = Replay(capacity, spec.total_envs, features, actions, self.device, expected)

        self.advisor = None
        if model.critics:
            self.advisor = ReplayAdvantages(model.critics, self.flat, spec, parallel)
        actor = self.flat.of(model.encoder, model.distribution, model.actor)
        self.actor_optimizer = Optimizer(spec.optimizer, actor, spec.grad_clip, EPSILON)
        self.q_head = head = QHead(model, self.flat, spec, parallel)
        self._targets = [head.target]
        # As submodules, these are saved.
        self.q_updater, self.target_q = head.updater, head.target.head
        self.target_q_encoder = head.target.encoder
        self.q_encoder_optimizer = head.optimizer if spec.chain else None
        vars(self)["_actor"] = behind(model.encoder, model.actor)  # and this is not
        self._actor: Network

        self.register_buffer("seen", torch.tensor(0))
        self._lr = self.flat.values.new_zeros(())
        self._rounding = Rounding.ALL.allowed(spec.bfloat16)
        self._find_targets = self._graphed(self._bellman_targets)
        self._take_q_step = self._graphed(self._q_step)
        self._take_actor_step = self._graphed(self._actor_step)

    def look_ahead(self, next_inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """The actions of the Bellman target and, if entropy counts, their log-probabilities."""
        raise NotImplementedError

    def climbed(self) -> list[Network]:
        """The actor maximises the lowest of these networks' members."""
        raise NotImplementedError

    def alpha(self) -> Tensor:
        """The weight of the entropy."""
        return self._lr.new_zeros(())

    def tune_alpha(self, log_probs: Tensor) -> None:
        """Leave a gradient for the actor's optimiser."""

    def entropy_value(self, observations: Tensor, generator: torch.Generator) -> Tensor | float:
        """The part of Q, in reward units, that is the bonus for future entropy."""
        return 0.0

    def figures(self, entropy: Tensor | None) -> dict[str, Tensor]:
        """The objective's own diagnostics."""
        return {}

    def _update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        model, settings = self.model, self.settings
        rollout = rollout.to(self.device)
        raw = model.observations.raw
        self.replay.add(
            replace(
                rollout,
                observations=raw(rollout.observations),
                final_observations=raw(rollout.final_observations),
            )
        )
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
        self._share_buffers()
        self._check_finite(iteration)
        if model.critics and estimate:
            model.critics.track(estimate)
        if self.evidence and stop:
            figures |= self._keep_evidence(
                rollout, *self._rollout_values(rollout, streams[0]), iteration
            )
        figures |= self.figures(figures.pop("entropy", None))
        return describe(model.critics, model.returns.scale, estimate, **figures)

    def _round(
        self,
        updates: range,
        rates: Rates,
        figures: dict[str, Tensor],
        generator: torch.Generator,
        ugtc_generator: torch.Generator,
    ) -> AdvantageEstimate | None:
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
        if self.spec.chain:  # it moves first; the actor follows the new sample
            figures |= self._sample_q(batches, noises, subsets, rates, generator)
        for index, (batch, noise, subset) in enumerate(zip(batches, noises, subsets, strict=True)):
            if self.q_head.optimizer:
                figures["qf_loss"] = self._take_q_step(batch, noise[0], subset)
            if index in acting:
                step = self._take_actor_step(batch, noise[1], advice[acting.index(index)])
                figures["q_mean"], figures["entropy"] = step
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
        actions, log_probs = self.look_ahead(next_inputs, noise)
        values = self.q_head.target_values(torch.cat([next_inputs, actions]))
        ahead = values.index_select(0, subset).amin(0)
        if log_probs is not None:
            ahead.addcmul_(self.alpha(), log_probs, value=-1)
        return torch.addcmul(rewards, discounts, ahead), values

    def _q_step(self, batch: Tensor, noise: Tensor, subset: Tensor) -> Tensor:
        batch, noise = self.parallel.share(batch), self.parallel.share(noise)
        targets, _ = self._bellman_targets(batch, noise, subset)
        weight = self.q_loss_weight / self.batch_size
        return self.q_head.descend(batch[: self.widths[0]], targets, weight, self._lr)

    def _sample_q(
        self,
        batches: Tensor,
        noises: Tensor,
        subsets: Tensor,
        rates: Rates,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        found = map(self._find_targets, batches, noises[:, 0], subsets, strict=False)
        table = torch.cat([torch.cat(pair) for pair in found], 1)  # a call reuses the last's memory
        targets, ahead = table[:1], table[1:]
        sharpness, pairs = self.settings.backup_sharpness, batches[:, : self.widths[0]]
        weights = backup_weights(ahead, sharpness) if sharpness else None
        return self.q_head.sample(pairs, targets, weights, rates.critic_lr, generator)

    def _actor_step(self, batch: Tensor, noise: Tensor, advice: Tensor) -> tuple[Tensor, Tensor]:
        """One step on mean(alpha * log pi(a | s) - Q(s, a)), for the actor's own a, and under UGTC
        on -eta * mean|Q| * mean(max(A, 0) * log pi(a | s)) too, for stored a. Targets follow."""
        model, weight, rounding = self.model, 1 / self.batch_size, self._rounding
        inputs, noise = self.parallel.share(batch)[: model.features], self.parallel.share(noise)
        count, advised = inputs.shape[1], self.parallel.share(advice)
        both = torch.cat([inputs, advised[: model.features]], 1) if len(advice) else inputs
        actor = self._actor.forward(both, rounding, train=True)
        outputs = actor.outputs[0]
        actions, log_probs, backward = model.distribution.draw(outputs[:, :count], noise)

        pairs = torch.cat([inputs, actions])
        passes = [q.forward(pairs, rounding) for q in self.climbed()]
        values = torch.cat([each.outputs for each in passes])
        lowest, which = values.min(0, keepdim=True)
        at_values = torch.zeros_like(values).scatter_(0, which, -weight).chunk(len(passes))
        slopes: list[Any] = [
            q.pullback(at, model.features) for q, at in zip(passes, at_values, strict=True)
        ]
        at_outputs = backward(sum(slopes[1:], slopes[0]), self.alpha() * weight)
        if len(advice):
            size = lowest.abs().sum() * weight
            self.parallel.sum_(size)
            pull = advised[-1] * (size * (-self.settings.advantage_weight / advice.shape[1]))
            toward = model.distribution.toward(outputs[:, count:], advised[model.features : -1])
            at_outputs = torch.cat([at_outputs, toward * pull], 1)
        actor.pullback(at_outputs[None])
        self.tune_alpha(log_probs)

        self.parallel.sum_(self.actor_optimizer.flat.gradient)
        self.actor_optimizer.step(self._lr)
        for target in self._targets:
            target.follow(self.settings.tau)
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
        finals = values[cells:]
        if len(finals):  # the return table counts rewards, and no entropy
            finals = finals - self.entropy_value(observations.flatten(0, 1), generator)
        return along[:-1], rollout.reached(along, finals)
