"""Stochastic-gradient Langevin and Hamiltonian dynamics on a flat buffer.

The target is the posterior of a pseudo-population of N returns R ~ Normal(V, sigma^2):

    p(psi) ~ prior(psi) * exp(-N * E[(R - V)^2] / (2 sigma^2))

With temperature T = sigma^2 / N and force g = w * (mean((R - V) grad V) + T grad log prior),
a step of size h and friction a is

    m = (1 - a) m + a h g + a sqrt(2 h T) noise;  psi += m

SGLD is the case a = 1. The paper's step is h = epsilon * n / (2 sigma^2) for a batch of n.
"""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.specs import ChainSpec

# The batches' own noise may supply this share of what a step should have, and no more. The share
# is estimated one parameter at a time, so its correlations are what is left of the error.
NOISE_SHARE = 0.2
# Until this many pseudo-populations have been seen, the chain is burning in and takes longer steps.
BURN_IN = 4


class Sampler(nn.Module):
    """Call `begin`, then `step` a few times on one batch or its minibatches, then `end`."""

    momentum: Tensor
    square: Tensor  # running mean of g^2
    steps: Tensor
    previous_force: Tensor  # the mean g on the batch before
    force_variance: Tensor  # of that mean, from one batch to the next
    batches: Tensor

    def __init__(self, flat: Flat, spec: ChainSpec) -> None:
        super().__init__()
        self.flat, self.spec = flat, spec
        self.friction = spec.friction if spec.sampler == "sghmc" else 1.0
        for name in ("momentum", "square", "previous_force", "force_variance"):
            self.register_buffer(name, torch.zeros_like(flat.values))
        for name in ("steps", "batches"):
            self.register_buffer(name, flat.values.new_zeros(()))
        # Fixed for the length of a batch, and kept in place for `Graphed`.
        scratch = flat.values.new_zeros(8, len(flat.values))
        self._weight, self._pull, self._heat, self._ceiling = scratch[:4]
        self._batch_noise, self._total_force, self._lr, self.step_size = scratch[4:]
        self._count = 1

    def begin(
        self,
        lr: float,
        variance: Tensor,
        weight: Tensor,
        *,
        size: int,
        count: int,
        seen: Tensor | int,
    ) -> None:
        """Prepare for `count` steps on minibatches of `size`, `seen` transitions into the run.

        `variance` (sigma^2) and `weight` (w) are numbers, or one for each parameter.
        """
        population = self.spec.pseudo_population
        temperature = variance / population
        self._count = count
        self._weight.copy_(weight)
        self._pull.copy_(temperature / self.spec.prior_std**2)
        self._heat.copy_(2 * temperature)
        self._total_force.zero_()
        if not self.spec.preconditioned:
            self.step_size.copy_(lr * size / (2 * variance))
            return
        self._lr.fill_(lr)
        # Steps on one batch share its error, so each carries `count` times that error's variance.
        torch.mul(self.force_variance, count, out=self._batch_noise)
        allowed = NOISE_SHARE * (self._heat * (BURN_IN * population / seen)).maximum(self._heat)
        torch.minimum(allowed / (self._batch_noise + 1e-30), 0.1 / self._pull, out=self._ceiling)

    def step(self, noise: Tensor) -> None:
        """`flat.gradient` holds that of mean((R - V)^2) / 2, and `noise` is standard normal."""
        values, gradient = self.flat
        force = gradient.addcmul_(self._pull, values).mul_(self._weight).neg_()
        size, friction, heat = self.step_size, self.friction, self._heat
        if self.spec.preconditioned:
            self._total_force.add_(force)
            self.square.lerp_(force.square(), 0.01)
            typical = (self.square / (1 - 0.99 ** self.steps.add_(1))).sqrt_()
            torch.minimum(self._lr / typical.add_(1e-5), self._ceiling, out=size)
            heat = torch.addcmul(heat, size, self._batch_noise, value=-1).clamp_min_(0)
        move = force.mul_(size).addcmul_((heat * size).sqrt_(), noise, value=self.spec.noise_gain)
        values.add_(self.momentum.lerp_(move, friction))

    def end(self) -> None:
        force = self._total_force / self._count
        # Differences of successive batches leave out the force's slowly changing true part. A jump
        # in that part, as at the start, would pass for noise and freeze the chain: so the first
        # batches are forgotten quickly, and later no single difference counts for too much.
        latest, known = (force - self.previous_force).square_().div_(2), self.force_variance
        latest = torch.where(known > 0, latest.minimum(25 * known), latest)
        known.lerp_(latest, (8 / (self.batches.add_(1) + 7)).clamp_min_(0.02))
        self.previous_force.copy_(force)

    def batch_noise_share(self) -> Tensor:
        """How much of each parameter's noise comes from the batches, and not from injection."""
        return (self.step_size * self._batch_noise / self._heat).clamp_max(1)
