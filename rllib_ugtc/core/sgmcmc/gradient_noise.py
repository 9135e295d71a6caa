"""The noise that stochastic gradients bring of themselves. All tensors are [parameters]."""

import torch
from torch import Tensor


def updated_variance(variance: Tensor, force: Tensor, previous: Tensor, batches: Tensor) -> Tensor:
    """A running estimate of the force's variance from batch to batch, after `batches` of them.

    Half the squared successive difference (von Neumann's estimator) leaves out the force's slowly
    changing mean. A jump in that mean, as at the start, would pass for noise and freeze the chain:
    so the first batches are forgotten quickly, and later differences are winsorised.
    """
    latest = (force - previous).square_().div_(2)
    latest = torch.where(variance > 0, latest.minimum(25 * variance), latest)
    return variance.lerp(latest, (8 / (batches + 7)).clamp_min_(0.02))


def heat_to_inject(heat: Tensor, step_size: Tensor, gradient_noise: Tensor) -> Tensor:
    """2 T - h Var(g), or 0: the noise correction of SGHMC (Chen, Fox and Guestrin, 2014)."""
    return torch.addcmul(heat, step_size, gradient_noise, value=-1).clamp_min_(0)
