"""Continuous actions of on-policy actors."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor, nn

from rllib_ugtc.core.distributions.base import Backward, Distribution
from rllib_ugtc.core.specs import ModelSpec

_LOG_2PI = math.log(2 * math.pi)


class Gaussian(Distribution):
    """Independent normal actions, each with a learned width that is the same in every state."""

    def __init__(self, size: int, log_std: float, width: int = 1) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.full((size, width), log_std))

    @classmethod
    def suiting(cls, spec: ModelSpec) -> Self | None:
        return cls(spec.action_size, spec.log_std_init)

    def variance(self, latent: Tensor) -> tuple[Tensor, Callable[[Tensor], object]]:
        """The variance, and a function that carries a gradient at its log back to `log_std`."""

        def backward(at_log_variance: Tensor) -> Tensor:
            return torch.mul(at_log_variance.sum(1, keepdim=True), 2, out=self.log_std.grad)

        return (2 * self.log_std).exp(), backward

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        return iter(torch.randn(steps, self.size, envs, generator=generator) * self.log_std.exp())

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        return outputs + noise

    def squared_noise(self, outputs: Tensor, latent: Tensor, actions: Tensor) -> Tensor:
        """Each action's squared distance from the mean, in standard deviations."""
        return (actions - outputs).square() / self.variance(latent)[0]

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def entropy(self, outputs: Tensor, latent: Tensor) -> Tensor:
        variance, _ = self.variance(latent)
        return 0.5 * (variance.log() + _LOG_2PI + 1).expand_as(outputs).sum(0)

    def log_prob(self, outputs: Tensor, latent: Tensor, actions: Tensor) -> tuple[Tensor, Backward]:
        variance, through_variance = self.variance(latent)
        error = actions - outputs
        slope = error / variance
        squared = error * slope

        def backward(at_log_prob: Tensor, at_entropy: Tensor) -> Tensor:
            through_variance(torch.addcmul(at_entropy, at_log_prob, squared - 1).mul_(0.5))
            return slope * at_log_prob

        return (squared + variance.log()).sum(0).add_(self.size * _LOG_2PI).mul_(-0.5), backward


class StateDependentGaussian(Gaussian):
    """gSDE (Raffin et al., 2021): noise is a random linear function of the actor's last layer.

    The function is held for `hold` steps, so exploration is smooth in time. As in
    Stable-Baselines3's PPO, the variance sends no gradient into the layer.
    """

    def __init__(self, size: int, log_std: float, width: int, hold: int) -> None:
        super().__init__(size, log_std, width)
        self.hold = hold

    @classmethod
    def suiting(cls, spec: ModelSpec) -> Self | None:
        width, hold = spec.fcnet_hiddens[-1], spec.sde_sample_freq
        return cls(spec.action_size, spec.log_std_init, width, hold) if spec.use_sde else None

    def variance(self, latent: Tensor) -> tuple[Tensor, Callable[[Tensor], object]]:
        weights, energy = (2 * self.log_std).exp(), latent.detach().square()
        variance = weights @ energy + 1e-6

        def backward(at_log_variance: Tensor) -> Tensor:
            at_weights = (at_log_variance / variance) @ energy.T
            return torch.mul(at_weights.mul_(2), weights, out=self.log_std.grad)

        return variance, backward

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        std = self.log_std.exp()[..., None]
        for start in range(0, steps, self.hold):
            function = torch.randn(*self.log_std.shape, envs, generator=generator).mul_(std)
            yield from [function] * min(self.hold, steps - start)

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        return (noise * latent).sum(1).add_(outputs)
