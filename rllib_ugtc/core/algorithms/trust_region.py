"""Holds an on-policy update near the policy that sampled its rollout.

Adam moves weights by about the same amount whatever the policy's width, so as the policy narrows
each step is worth more KL divergence, until one throws it off. PPO's clipping does not stop that.
"""

import math

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.algorithms.losses import approximate_kl
from rllib_ugtc.core.distributions.gaussian import Gaussian
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.networks.protocol import chunks

MARGIN = 1.5  # the limit is this times the target, as in Stable-Baselines3
MEASURED_STEPS = 512
NOISE_STEPS = 2048
FORGETTING = 6  # a variance falls as the width to the power 2, and its history must fall faster
BACKTRACKS = 30
SHRINK, GROW, LEAST_SCALE = 0.5, 1.25, 1e-6
# The slope of standardised advantages in a log width that counts as clear: a floor, and so many
# standard errors.
CLEAR_SLOPE, STANDARD_ERRORS = 0.1, 2
GAIN = 2


class TrustRegion(nn.Module):
    """Call `begin`, ask `exceeded` after each epoch, then call `end`."""

    step_scale: Tensor  # the factor on the step size; on the CPU

    def __init__(self, model: Model, actor: Flat, target: float, parallel: DataParallel) -> None:
        super().__init__()
        vars(self)["model"] = model  # not a submodule: its weights are saved apart
        self.model: Model
        self.actor, self.target, self.parallel = actor, target, parallel
        self.register_buffer("step_scale", torch.ones((), dtype=torch.float64))

    def begin(
        self, inputs: Tensor, actions: Tensor, advantages: Tensor, order: Tensor, bonus: float
    ) -> None:
        """Steps are the last axis, `order` is a random one of them, and `bonus` the entropy's."""
        rows = order[:NOISE_STEPS]
        self._change = self._narrowing(inputs[:, rows], actions[:, rows], advantages[rows], bonus)
        rows = order[:MEASURED_STEPS]
        self._inputs, self._actions = inputs[:, rows], actions[:, rows]
        # Only the weights' move counts: no step size undoes that of the normalisers or of BatchNorm.
        encoder = self.model.encoder
        self._statistics = (
            {k: v.clone() for k, v in encoder.module.named_buffers()} if encoder else {}
        )
        self._log_probs = self._measured_log_probs()
        self._start, self._stopped = self.actor.values.clone(), False

    def exceeded(self, log_ratio: Tensor) -> bool:
        """The last minibatch's ratios are a free hint, but they hold any dropout's noise too."""
        limit = MARGIN * self.target
        self._stopped = self._mean(approximate_kl(log_ratio)) > limit and self.kl() > limit
        return self._stopped

    def end(self) -> None:
        """Halve the actor's move until it is within the limit (a backtracking line search, as in
        TRPO), and adapt the next update's step size (as Heess et al., 2017, adapt a penalty)."""
        halvings = 0
        while not (kl := self.kl()) <= MARGIN * self.target and halvings < BACKTRACKS:
            self.actor.values.lerp_(self._start, 0.5)
            halvings += 1
        factor = SHRINK ** max(halvings, self._stopped) if halvings or self._stopped else 1.0
        if factor == 1 and kl < self.target / MARGIN:
            factor = GROW
        self.step_scale.mul_(factor).clamp_(LEAST_SCALE, 1)
        if self._change is not None:
            self.model.distribution.log_std.add_(self._change[:, None])
            # Returns under the wider noise would keep the critics' unit far too coarse.
            self.model.returns.count.mul_((FORGETTING * self._change.min()).exp())

    def _narrowing(
        self, inputs: Tensor, actions: Tensor, advantages: Tensor, bonus: float
    ) -> Tensor | None:
        """The change in each log width where the noise is clearly what costs reward: a natural
        gradient step (as in xNES), up to the target. Adam would take thousands of steps to
        cross from bounds of ±1,000 to useful actions near 1."""
        distribution = self.model.distribution
        if not isinstance(distribution, Gaussian) or len(advantages) < 2:
            return None
        pieces = zip(chunks(inputs), chunks(actions), strict=True)
        squares = torch.cat(
            [distribution.squared_noise(*self.model.policy(x), a) for x, a in pieces], 1
        )
        terms = (squares - 1) * (advantages - advantages.mean()) / (advantages.std() + 1e-30)
        # Each width by itself, and all together, as among many each has little effect.
        own, common = _clear_slope(terms + bonus), _clear_slope((terms + bonus).sum(0))
        change = GAIN * own.minimum(common)
        # A change d of a log width is a divergence of about d^2.
        return change / (change.norm() / math.sqrt(self.target)).clamp_min(1)

    def kl(self) -> float:
        return self._mean(approximate_kl(self._measured_log_probs() - self._log_probs))

    def _measured_log_probs(self) -> Tensor:
        model, features = self.model, self._inputs
        if model.encoder:
            features = model.encoder.predict_with(self._statistics, features)
        outputs, latent, _ = model.actor.forward(features)
        return model.distribution.log_prob(outputs[0], latent[0], self._actions)[0]

    def _mean(self, values: Tensor) -> float:
        """The same number on every learner, so that they all decide alike."""
        self.parallel.sum_(mean := values.mean() / self.parallel.size)
        return float(mean)


def _clear_slope(terms: Tensor) -> Tensor:
    """The part of a negative mean, over the last axis, that is beyond doubt."""
    error = terms.std(-1) / math.sqrt(terms.shape[-1])
    return (terms.mean(-1) + STANDARD_ERRORS * error + CLEAR_SLOPE).clamp_max_(0)
