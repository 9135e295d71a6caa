"""Off-policy actors, whose actions lie within ±1. Shapes are those of `base`."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from rllib_ugtc.core.distributions.base import Distribution

# Takes the loss's gradient at the actions, and at each log-probability (one number).
Backward = Callable[[Tensor, Tensor], Tensor]

LOG_STD_RANGE = (-20.0, 2.0)
ACTION_LIMIT = 0.999  # atanh of a stored action stays finite


class Bounded(Distribution):
    """Until learning starts, actions are uniform over the bounds."""

    warming_up: Tensor

    def __init__(self, dimensions: int, size: int, warming_up: bool) -> None:
        super().__init__()
        self.dimensions, self.size = dimensions, size
        self.register_buffer("warming_up", torch.tensor(warming_up))

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        return iter(torch.randn(steps, self.dimensions, envs, generator=generator))

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        uniform = torch.erf(noise / math.sqrt(2))
        return torch.where(self.warming_up, uniform, self.explore(outputs, noise))

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[: self.dimensions].tanh()

    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError

    def uphill(self, outputs: Tensor, slope: Tensor) -> Tensor:
        """A gradient at the most likely action, as one at the noise."""
        raise NotImplementedError

    def draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Backward]:
        """The actions that the actor is trained through, and their log-probabilities."""
        raise NotImplementedError

    def toward(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """The gradient at `outputs` of the log-probability of stored `actions`."""
        raise NotImplementedError


class SquashedGaussian(Bounded):
    """SAC's actor: the tanh of a normal whose mean and log width are the outputs."""

    def __init__(self, dimensions: int, warming_up: bool, alpha: float) -> None:
        super().__init__(dimensions, 2 * dimensions, warming_up)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha)))  # the entropy's weight

    def _parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, free = outputs.chunk(2)
        log_std = free.clamp(*LOG_STD_RANGE)
        return mean, log_std, log_std == free

    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std, _ = self._parts(outputs)
        return torch.addcmul(mean, log_std.exp(), noise).tanh_()

    def uphill(self, outputs: Tensor, slope: Tensor) -> Tensor:
        mean, log_std, _ = self._parts(outputs)
        return slope * (1 - mean.tanh().square()) * log_std.exp()

    def draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Backward]:
        mean, log_std, unclamped = self._parts(outputs)
        offset = log_std.exp().mul_(noise)
        actions = (mean + offset).tanh_()
        slope = 1 - actions.square()
        padded = slope + 1e-6
        terms = torch.addcmul(log_std, noise, noise, value=0.5).add_(padded.log())
        log_probs = -terms.sum(0) - 0.5 * self.dimensions * math.log(2 * math.pi)

        def backward(at_actions: Tensor, at_log_prob: Tensor) -> Tensor:
            at_mean = torch.addcmul(at_actions, actions / padded, at_log_prob, value=2).mul_(slope)
            return torch.cat([at_mean, (at_mean * offset).sub_(at_log_prob).mul_(unclamped)])

        return actions, log_probs, backward

    def toward(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std, unclamped = self._parts(outputs)
        narrowness = (-log_std).exp()
        error = (actions.clamp(-ACTION_LIMIT, ACTION_LIMIT).atanh() - mean) * narrowness
        return torch.cat([error * narrowness, (error.square() - 1) * unclamped])


class Deterministic(Bounded):
    """TD3's actor: the tanh of the outputs. It explores with added noise, and counts as a normal
    of a fixed `width` where a log-probability is wanted."""

    def __init__(self, dimensions: int, warming_up: bool, noise: float, width: float) -> None:
        super().__init__(dimensions, dimensions, warming_up)
        self.exploration_noise, self.width = noise, width

    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return outputs.tanh().add_(noise, alpha=self.exploration_noise).clamp_(-1, 1)

    def uphill(self, outputs: Tensor, slope: Tensor) -> Tensor:
        return slope

    def draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Backward]:
        actions = outputs.tanh()
        log_probs = outputs.new_zeros(outputs.shape[1])
        return actions, log_probs, lambda at_actions, _: at_actions * (1 - actions.square())

    def toward(self, outputs: Tensor, actions: Tensor) -> Tensor:
        own = outputs.tanh()
        return (actions - own) * (1 - own.square()) / self.width**2
