"""Running standardisation of observations and of returns."""

import torch
from torch import Tensor, nn

OBSERVATION_CLIP = 10.0


class Normalizer(nn.Module):
    """(x - shift) / scale, from the mean and variance of everything seen so far.

    Features that are not `active` pass unchanged. `floor` is added to the variance. A feature
    without any spread keeps a scale of 1. Unless `centred`, the shift is 0 and the scale is the
    root mean square.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor
    active: Tensor

    def __init__(self, active: Tensor, floor: float = 0.0, centred: bool = True) -> None:
        super().__init__()
        self.floor, self.centred = floor, centred
        self.enabled = bool(active.any())
        self.register_buffer("active", active, persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(active.shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(active.shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(active.shape))
        self.register_buffer("scale", torch.ones(active.shape))

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.shift).div_(self.scale)

    def restore(self, standardized: Tensor) -> Tensor:
        return torch.addcmul(self.shift, standardized, self.scale)

    def blank(self) -> bool:
        """Whether the scale is still a placeholder, for want of any spread in the data."""
        return self.enabled and not bool(self.variance.any())

    def update(self, batch: Tensor) -> None:
        """Fold in [samples, ...] by the pairwise formula of Chan, Golub and LeVeque."""
        if not self.enabled:
            return
        batch = batch.double()
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)
        share = len(batch) / self.count.add_(len(batch))
        step = mean - self.mean
        self.variance.lerp_(variance + (1 - share) * step.square(), share)
        self.mean.add_(share * step)
        # Rounding leaves a constant with a trace of variance, which must not become the scale.
        self.variance.mul_(self.variance > 1e-20 * self.mean.square())
        spread = self.variance if self.centred else self.variance + self.mean.square()
        self.shift.copy_(self.mean * self.active * self.centred)
        self.scale.copy_(torch.where(self.active & (spread > 0), (spread + self.floor).sqrt(), 1.0))
