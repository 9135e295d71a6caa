"""The state of an SG-MCMC sampler on a flat buffer, and the order of its steps.

The target is the posterior of a pseudo-population of N returns R ~ Normal(V, sigma^2):

    p(psi) ~ prior(psi) * exp(-N * E[(R - V)^2] / (2 sigma^2))

Its temperature is T = sigma^2 / N, and the force g = w * (mean((R - V) grad V) + T grad log prior).
The formulas are in `diffusions`, `step_sizes` and `gradient_noise`.
"""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.sgmcmc import diffusions, gradient_noise, step_sizes
from rllib_ugtc.core.specs import ChainSpec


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
        self.diffusion = getattr(diffusions, spec.sampler)
        for name in ("momentum", "square", "previous_force", "force_variance"):
            self.register_buffer(name, torch.zeros_like(flat.values))
        for name in ("steps", "batches"):
            self.register_buffer(name, flat.values.new_zeros(()))
        # Fixed for the length of a batch, and kept in place for `Graphed`.
        scratch = flat.values.new_zeros(8, len(flat.values))
        self._weight, self._prior_pull, self._heat, self._ceiling = scratch[:4]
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
        self._prior_pull.copy_(temperature / self.spec.prior_std**2)
        self._heat.copy_(2 * temperature)
        self._total_force.zero_()
        if not self.spec.preconditioned:
            self.step_size.copy_(step_sizes.unpreconditioned(lr, size, variance))
            return
        self._lr.fill_(lr)
        # Steps on one batch share its error, so each carries `count` times that error's variance.
        torch.mul(self.force_variance, count, out=self._batch_noise)
        self._ceiling.copy_(
            step_sizes.ceiling(self._heat, self._batch_noise, self._prior_pull, population, seen)
        )

    def step(self, noise: Tensor) -> None:
        """`flat.gradient` holds that of mean((R - V)^2) / 2, and `noise` is standard normal."""
        values, gradient = self.flat
        force = gradient.addcmul_(self._prior_pull, values).mul_(self._weight).neg_()
        size, heat = self.step_size, self._heat
        if self.spec.preconditioned:
            self._total_force.add_(force)
            self.square.lerp_(force.square(), step_sizes.SQUARE_RATE)
            scaled = step_sizes.rmsprop(self._lr, self.square, self.steps.add_(1))
            torch.minimum(scaled, self._ceiling, out=size)
            heat = gradient_noise.heat_to_inject(heat, size, self._batch_noise)
        self.momentum.copy_(self.diffusion(self.momentum, force, size, heat, noise, self.spec))
        values.add_(self.momentum)

    def end(self) -> None:
        force, variance = self._total_force / self._count, self.force_variance
        batches = self.batches.add_(1)
        variance.copy_(
            gradient_noise.updated_variance(variance, force, self.previous_force, batches)
        )
        self.previous_force.copy_(force)

    def batch_noise_share(self) -> Tensor:
        """How much of each parameter's noise comes from the batches, and not from injection."""
        return (self.step_size * self._batch_noise / self._heat).clamp_max(1)
