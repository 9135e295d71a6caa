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
NOISE_STEPS = 2048  # or up to twice as many
FORGETTING = 6  # a variance falls as the width to the power 2, and its history must fall faster
MANY_STEPS = 4
BACKTRACKS = 30
SHRINK, GROW, LEAST_SCALE = 0.5, 1.25, 1e-6
# The slope of standardised advantages in a log width that counts as clear: a floor, and so many
# standard errors.
CLEAR_SLOPE, STANDARD_ERRORS = 0.1, 2
GAIN = 2
# Bounds are too wide only if the most likely actions vary by less than this. A policy that uses its
# range needs its noise to explore, whatever that costs: a hopper would settle for standing still.
LITTLE_USED = 0.1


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
        self, inputs: Tensor, actions: Tensor, advantages: Tensor, log_probs: Tensor, bonus: float
    ) -> None:
        """Steps are the last axis, and `bonus` is the entropy's weight."""
        self._inputs, self._actions = inputs, actions
        self._change = self._narrowing(advantages, log_probs, bonus)
        self._start = self.actor.values.clone()
        self._steps, self._hint, self._stopped = 0, 0.0, False
        self._reference: tuple[Tensor, Tensor] | None = None

    def exceeded(self, log_ratio: Tensor, order: Tensor, steps: int) -> bool:
        """After an epoch of so many `steps`, over the rollout in this `order`.

        The last minibatch's ratios are a free hint, but they hold any dropout's noise too.
        """
        self._order, self._steps = order, self._steps + steps
        self._hint = self._mean(approximate_kl(log_ratio[..., :MEASURED_STEPS]))
        self._stopped = self._hint > MARGIN * self.target and self.kl() > MARGIN * self.target
        return self._stopped

    def end(self) -> None:
        """Halve the actor's move until it is within the limit (a backtracking line search, as in
        TRPO), and adapt the next update's step size (as Heess et al., 2017, adapt a penalty)."""
        # The hint misses only the last step, which among many is a small part of the move.
        calm = self._steps >= MANY_STEPS and self._hint < self.target / MARGIN
        kl, halvings = self._hint if calm else self.kl(), 0
        while not kl <= MARGIN * self.target and halvings < BACKTRACKS:
            self.actor.values.lerp_(self._start, 0.5)
            kl, halvings = self.kl(), halvings + 1
        factor = GROW if kl < self.target / MARGIN else 1.0
        if halvings or self._stopped:
            factor = SHRINK ** max(halvings, 1)
        self.step_scale.fill_(min(max(factor * float(self.step_scale), LEAST_SCALE), 1))
        if self.model.spec.bounded_actions:
            self._return_to_bounds()
        if self._change is not None:
            self.model.distribution.get_parameter("log_std").add_(self._change[:, None])
            # Returns under the wider noise would keep the critics' unit far too coarse.
            self.model.returns.count.mul_((FORGETTING * self._change.min()).exp())

    def _return_to_bounds(self) -> None:
        """Move an action's mean back to a bound that it has passed in every state. That changes no
        most likely action, and out there all draws are clipped alike, so nothing is learned."""
        if max(map(abs, self._actions.mean(1).tolist())) > 1:
            means = torch.cat([self.model.policy(x)[0] for x in chunks(self._inputs)], 1)
            excess = (means.amin(1) - 1).clamp_min_(0) + (means.amax(1) + 1).clamp_max_(0)
            _, output_bias = self.model.actor.layers[-1]
            output_bias.sub_(excess[:, None])

    def _narrowing(self, advantages: Tensor, log_probs: Tensor, bonus: float) -> Tensor | None:
        """The change in each log width where the noise is clearly what costs reward: a natural
        gradient step (as in xNES), up to the target. Adam would take thousands of steps to
        cross from bounds of ±1,000 to useful actions near 1."""
        distribution = self.model.distribution
        if not isinstance(distribution, Gaussian) or len(advantages) < 2:
            return None
        deviation, mean = torch.std_mean(advantages)
        advantages = (advantages - mean).div_(deviation + 1e-30)
        # A log-probability is minus half the squared noise, so the common slope needs no pass.
        if -2 * self._mean(advantages * log_probs) > -CLEAR_SLOPE:
            return None
        rows = slice(None, None, len(advantages) // NOISE_STEPS | 1)  # odd, to meet every env
        outputs, latent = self.model.policy(self._inputs[:, rows])
        if outputs.clamp(-1, 1).std(1).max() > LITTLE_USED:
            return None
        squares = distribution.squared_noise(outputs, latent, self._actions[:, rows])
        terms = ((squares - 1) * advantages[rows]).add_(bonus)
        # Each width by itself, and all together, as among many each has little effect.
        slopes = _clear_slope(torch.cat([terms, terms.sum(0, keepdim=True)]))
        change = GAIN * slopes[:-1].minimum(slopes[-1])
        # A change d of a log width is a divergence of about d^2.
        return change / (change.norm() / math.sqrt(self.target)).clamp_min(1)

    def kl(self) -> float:
        """Of the weights' move alone: no step size undoes a normaliser's, or BatchNorm's."""
        if self._reference is None or self.model.encoder:
            rows, moved = self._order[:MEASURED_STEPS], self.actor.values.clone()
            self.actor.values.copy_(self._start)
            self._reference = rows, self._log_probs(rows)
            self.actor.values.copy_(moved)
        rows, before = self._reference
        return self._mean(approximate_kl(self._log_probs(rows) - before))

    def _log_probs(self, rows: Tensor) -> Tensor:
        outputs, latent = self.model.policy(self._inputs[:, rows])
        return self.model.distribution.log_prob(outputs, latent, self._actions[:, rows])[0]

    def _mean(self, values: Tensor) -> float:
        """The same number on every learner, so that they all decide alike."""
        self.parallel.sum_(mean := values.mean())
        return float(mean) / self.parallel.size


def _clear_slope(terms: Tensor) -> Tensor:
    """The part of a negative mean, over the last axis, that is beyond doubt."""
    error = terms.std(-1) / math.sqrt(terms.shape[-1])
    return (terms.mean(-1) + STANDARD_ERRORS * error + CLEAR_SLOPE).clamp_max_(0)
