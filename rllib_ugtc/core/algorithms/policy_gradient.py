"""The on-policy update: PPO, with A2C as its one-epoch, unclipped case."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate, scaled_advantages
from rllib_ugtc.core.algorithms.losses import approximate_kl, clipped_surrogate
from rllib_ugtc.core.algorithms.on_policy import OnPolicy
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trust_region import TrustRegion
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec

WIDE_LOG_STD = 7  # a thousand times the bounds


class _Step(NamedTuple):
    """What a minibatch step leaves behind for the diagnostics and the encoder."""

    outputs: Tensor
    latent: Tensor
    log_ratio: Tensor
    surrogate: Tensor
    at_features: Tensor | None  # the loss's gradient, for an encoder


class PolicyGradient(OnPolicy):
    model: Model

    def __init__(self, model: Model, spec: UpdateSpec, parallel: DataParallel = ALONE) -> None:
        super().__init__(model, spec, parallel)
        self.chain: Chain | None = None
        critics = model.critics.network
        if spec.chain:
            self.chain = Chain(critics, self.flat.of(critics), spec.chain, parallel)
        actor = model.encoder, model.distribution, model.actor
        optimized = self.flat.of(*actor) if self.chain else self.flat
        self.optimizer = Optimizer(spec.optimizer, optimized, spec.grad_clip)
        self.trust_region: TrustRegion | None = None
        if spec.target_kl:
            self.trust_region = TrustRegion(model, self.flat.of(*actor), spec.target_kl, parallel)
        # A rounded forward pass would blur the ratios of a narrow policy, or narrow intervals.
        rounding = Rounding.GRADIENTS if spec.kept_samples else Rounding.ALL
        self._actor_rounding = Rounding.GRADIENTS.allowed(spec.bfloat16)
        self._critic_rounding = rounding.allowed(spec.bfloat16)
        # These stay in place from one update to the next, as `Graphed` needs.
        self._rates = self.flat.values.new_zeros(4)
        self._lr, self._low, self._high, self._entropy_coeff = self._rates
        self._inputs = self._columns = self.flat.values.new_zeros(0)
        self._take_step: Callable[[Tensor], _Step]

    def _sample_critics(
        self,
        features: Tensor,
        targets: Tensor,
        errors: Tensor,
        lr: float,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        assert self.chain
        return self.chain.advance(features, targets, errors, lr, generator)

    def _optimize(
        self,
        inputs: Tensor,
        rollout: Rollout,
        estimate: AdvantageEstimate,
        rates: Rates,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        figures = {}
        if self.trust_region:
            scale = float(self.trust_region.step_scale)
            rates, figures["step_scale"] = (
                replace(rates, lr=rates.lr * scale),
                inputs.new_full((), scale),
            )
        self._load(inputs, rollout, estimate, rates)
        last = self._take_epochs(rates, generator)
        return figures | {
            "policy_loss": -last.surrogate,
            "entropy": self.model.distribution.entropy(last.outputs, last.latent),
            "approx_kl": approximate_kl(last.log_ratio),
            "clip_fraction": (last.log_ratio.expm1().abs() > self._high - 1).float(),
        }

    def _mend(self) -> str:
        log_std = getattr(self.model.distribution, "log_std", None)
        if log_std is not None and self._entropy_coeff > 0 and log_std.max() > WIDE_LOG_STD:
            return (
                "the entropy bonus has widened the action noise without end, so lower entropy_coeff"
            )
        return super()._mend()

    def _take_epochs(self, rates: Rates, generator: torch.Generator) -> _Step:
        spec, count = self.spec, len(self._inputs)
        region = self.trust_region if rates.lr else None  # or it would move a policy held still
        drawn = [torch.randperm(count, generator=generator) for _ in range(spec.num_epochs)]
        orders = torch.stack(drawn).to(self.device, non_blocking=True)
        if region:
            advantages, log_probs, actions, *_ = self._columns.T.split_with_sizes(self._rows)
            region.begin(self._inputs.T, actions, advantages[0], log_probs[0], rates.entropy_coeff)
        for order in orders:
            for minibatch in (minibatches := order.split(spec.minibatch_size or count)):
                last = self._take_step(minibatch)
            if region and region.exceeded(last.log_ratio, order, len(minibatches)):
                break
        if region:
            region.end()
        return last

    def _load(
        self, inputs: Tensor, rollout: Rollout, estimate: AdvantageEstimate, rates: Rates
    ) -> None:
        assert rollout.log_probs is not None
        returns = self.model.returns
        advantages = scaled_advantages(estimate, returns.scale, self.spec.normalize_advantages)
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
            self._take_step = self._graphed(self._step)
            # Behind an encoder the heads, which are ours, can still be replayed.
            self._find_gradients = Graphed(self._gradients, enabled=self.model.encoder is not None)
        self._inputs.copy_(inputs.T)
        self._columns.copy_(torch.cat(rows).T)
        clip = math.inf if rates.clip_param is None else rates.clip_param
        self._rates.copy_(torch.tensor([rates.lr, 1 - clip, 1 + clip, rates.entropy_coeff]))

    def _step(self, minibatch: Tensor) -> _Step:
        encoder, mine = self.model.encoder, self.parallel.share(minibatch)
        inputs = self._inputs.index_select(0, mine).T
        if encoder:
            encoded = encoder.forward(inputs, train=True)
            step = self._find_gradients(minibatch, encoded.outputs[0])
            assert step.at_features is not None
            encoded.pullback(step.at_features[None])
        else:
            step = self._gradients(minibatch, inputs)
        self.parallel.sum_(self.optimizer.flat.gradient)
        self.optimizer.step(self._lr)
        return step

    def _gradients(self, minibatch: Tensor, features: Tensor) -> _Step:
        """Of the mean over the minibatch of

            -surrogate - entropy_coeff * H + vf_loss_coeff * sum (V - R)^2

        where the sum is over the critics. If a chain moves those, that term trains only an encoder.
        """
        model, weight, mine = self.model, 1 / len(minibatch), self.parallel.share(minibatch)
        columns = self._columns.index_select(0, mine).T.contiguous()
        advantages, old_log_probs, actions, targets, *shares = columns.split_with_sizes(self._rows)
        inputs_from = 0 if model.encoder else None

        outputs, latent, pullback = model.actor.forward(features, self._actor_rounding, train=True)
        log_probs, backward = model.distribution.log_prob(outputs[0], latent[0], actions)
        log_ratio = log_probs - old_log_probs
        surrogate, slope = clipped_surrogate(log_ratio, advantages, self._low, self._high)
        at_outputs = backward(slope.mul_(-weight), self._entropy_coeff * -weight)
        at_features = pullback(at_outputs[None], inputs_from)

        if self.chain is None or model.encoder:
            emphasis = 2 * self.spec.vf_loss_coeff * weight
            weights = shares[0][:, None] * emphasis if shares else emphasis
            _, from_critics = model.critics.network.regress(
                features, targets, weights, self._critic_rounding, inputs_from
            )
            if at_features is not None and from_critics is not None:
                at_features += from_critics
        return _Step(outputs[0], latent[0], log_ratio, surrogate, at_features)
