"""Running standardisation of observations and of returns."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.ufuncs import call_numpy, viewable
from rllib_ugtc.core.specs import Outliers

CLIP = 10.0
LINEAR_RANGE = 5.0  # in standard deviations
FENCE = 10.0
QUANTILE_ROWS = 64


class Normalizer(nn.Module):
    """(x - shift) / scale, from the mean and variance of everything seen so far.

    Features that are not `active` pass unchanged, and one without any spread keeps a scale of 1.
    Unless `centred`, the shift is 0 and the scale is the root mean square.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor
    active: Tensor

    floor = 0.0  # added to the variance
    # Rounding leaves a constant with a trace of variance, which must not become the scale.
    resolution = 1e-20  # as a share of the squared mean

    def __init__(self, active: Tensor, centred: bool = True) -> None:
        super().__init__()
        self.centred, self.enabled = centred, bool(active.any())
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
        batch = self._counted(batch)
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)
        share = len(batch) / self.count.add_(len(batch))
        step = mean - self.mean
        self.variance.lerp_(variance + (1 - share) * step.square(), share)
        self.mean.add_(share * step)
        self.variance.mul_(self.variance > self.resolution * self.mean.square())
        spread = self.variance if self.centred else self.variance + self.mean.square()
        self.shift.copy_(self.mean * self.active * self.centred)
        self.scale.copy_(torch.where(self.active & (spread > 0), (spread + self.floor).sqrt(), 1.0))

    def _counted(self, batch: Tensor) -> Tensor:
        """The batch as the statistics take it."""
        return batch.double()


class ObservationNormalizer(Normalizer):
    """Keeps apart what differs, however rare, small or far from 0 it is.

    The shift is taken off in float64, no scale is too small, and far values are compressed where
    others clip them. With `outliers="clip"`, all is in float32, scales end at 1e-4, and values at
    ±10, as in runs of format 1.
    """

    def __init__(self, active: Tensor, outliers: Outliers) -> None:
        super().__init__(active)
        self.clips = outliers == "clip"
        if self.clips:
            self.floor = 1e-8
        elif self.enabled:
            self.shift, self.resolution = self.shift.double(), 1e-28

    def raw(self, observations: Tensor) -> Tensor:
        """In the precision that counts for this normaliser."""
        return observations.to(self.shift.dtype)

    def forward(
        self, observations: Tensor, statistics: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """What networks read, in float32. `statistics` are another shift and scale."""
        if not self.enabled:
            return observations.float()
        shift, scale = statistics or (self.shift, self.scale)
        if self.clips:
            return (observations.float() - shift).div_(scale).clamp_(-CLIP, CLIP)
        if not viewable(observations):
            return compress((observations - shift).float().div_(scale))
        shape = (
            np.broadcast_shapes(observations.shape, shift.shape)
            if statistics
            else observations.shape
        )
        standardized = torch.empty(shape, dtype=torch.float32)
        return call_numpy(_standardize, observations, shift, scale, standardized)

    def _counted(self, batch: Tensor) -> Tensor:
        batch = self.raw(batch).double()
        if self.clips:
            return batch
        if not viewable(batch):
            return winsorize(batch, self.mean, self.variance.sqrt())
        return call_numpy(_winsorize, batch, self.mean, self.variance, torch.empty_like(batch))


# These two go through NumPy, where a taped step can skip what hardly any batch needs.
def _standardize(x: np.ndarray, shift: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    np.subtract(x, shift, out)
    np.divide(out, scale, out)
    sizes = np.abs(out)
    if out.size and np.maximum.reduce(sizes, None) > LINEAR_RANGE:
        far = np.flatnonzero(sizes > LINEAR_RANGE)
        out.put(far, compress(out.take(far), np))


def _winsorize(x: np.ndarray, mean: np.ndarray, variance: np.ndarray, out: np.ndarray) -> None:
    np.square(np.subtract(x, mean, out), out)
    if (out > FENCE**2 * variance).any():
        x = winsorize(*map(torch.from_numpy, (x, mean, np.sqrt(variance)))).numpy()
    np.copyto(out, x)


def compress(x: Any, library: ModuleType = torch) -> Any:
    """The identity within ±LINEAR_RANGE, and logarithmic beyond: 20 becomes 8.4, and 1e9 26."""
    inner = x.clip(-LINEAR_RANGE, LINEAR_RANGE)
    return inner + library.asinh((x - inner).clip(-1e18, 1e18))


def winsorize(batch: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Pull the outliers of [samples, features] in, or one glitch would set a feature's scale.

    A value stays if it lies within wide Tukey fences around the batch's middle 7/8, or within
    FENCE deviations of what was seen before. A feature whose middle is constant stays whole: its
    rare values are all that it has to say.
    """
    ranked = batch[:: len(batch) // QUANTILE_ROWS | 1].sort(0).values  # odd, to meet every env
    edge = min(-(-len(ranked) // 16), (len(ranked) - 1) // 2)
    low, high = ranked[edge], ranked[-1 - edge]
    reach = (FENCE * (high - low)).masked_fill_(high == low, torch.inf)
    known = torch.where(deviation > 0, FENCE * deviation, -torch.inf)
    return batch.clamp((low - reach).minimum(mean - known), (high + reach).maximum(mean + known))
