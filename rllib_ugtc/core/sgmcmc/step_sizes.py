"""The step size h of each parameter. All tensors are [parameters], or broadcast to that."""

import torch
from torch import Tensor

SQUARE_RATE = 0.01  # the newest squared force's weight in their exponential moving average
# The gradient's own noise may supply this share of what a step should have, and no more. It is
# estimated one parameter at a time, so its correlations are what is left of the error.
NOISE_SHARE = 0.2
# Until this many pseudo-populations have been seen, the chain is burning in and takes longer steps.
BURN_IN = 4


def unpreconditioned(epsilon: float, batch_size: int, variance: Tensor) -> Tensor:
    """The step of Shih and Liang (2025): h = epsilon * n / (2 sigma^2), for a batch of n."""
    return epsilon * batch_size / (2 * variance)


def rmsprop(lr: Tensor, mean_square: Tensor, steps: Tensor) -> Tensor:
    """The diagonal preconditioner of pSGLD (Li et al., 2016): h = lr / sqrt(mean g^2).

    `mean_square` started at 0 that many `steps` ago, and gets Adam's bias correction.
    """
    return lr / (mean_square / (1 - (1 - SQUARE_RATE) ** steps)).sqrt_().add_(1e-5)


def ceiling(
    heat: Tensor, gradient_noise: Tensor, prior_pull: Tensor, population: int, seen: Tensor | int
) -> Tensor:
    """The largest h at which h * gradient_noise <= NOISE_SHARE * heat, `seen` transitions into
    the run, and at which the prior shrinks a parameter by at most a tenth in one step."""
    allowed = NOISE_SHARE * (heat * (BURN_IN * population / seen)).maximum(heat)
    return torch.minimum(allowed / (gradient_noise + 1e-30), 0.1 / prior_pull)
