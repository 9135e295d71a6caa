"""Action distributions on top of the actor, with their gradients written out.

Shapes: `outputs` [size, batch] and `latent` [width, batch] are the actor's last two layers;
`actions` is [dimensions, batch].
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

# Takes the loss's gradient at each log-probability [batch] and at each entropy (one number).
# Returns its gradient at `outputs`, and overwrites `.grad` of the distribution's own parameters.
Backward = Callable[[Tensor, Tensor], Tensor]

_LOG_2PI = math.log(2 * math.pi)


class Distribution(nn.Module):
    size: int

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        """The randomness of each step of a rollout, drawn in as few calls as may be."""
        raise NotImplementedError

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError

    def mode(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self, outputs: Tensor, latent: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, latent: Tensor, actions: Tensor) -> tuple[Tensor, Backward]:
        raise NotImplementedError


class Categorical(Distribution):
    """One independent choice per dimension. Shorter lists of options are padded and masked."""

    mask: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.shape = (len(choices), max(choices))
        self.size = math.prod(self.shape)
        self.padded = min(choices) < max(choices)
        padding = torch.arange(max(choices)) >= torch.tensor(choices)[:, None]
        self.register_buffer("mask", padding[..., None] * -1e30, persistent=False)

    def logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.view(*self.shape, outputs.shape[1])
        return logits + self.mask if self.padded else logits

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        uniform = torch.rand(steps, *self.shape, envs, generator=generator).clamp_min_(1e-20)
        return iter(uniform.log_().neg_().log_().neg_())  # Gumbel: its argmax is a draw

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        return (self.logits(outputs) + noise).argmax(1)

    def mode(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).argmax(1)

    def entropy(self, outputs: Tensor, latent: Tensor) -> Tensor:
        logs = self.logits(outputs).log_softmax(1)
        return -(logs.exp() * logs).sum((0, 1))

    def log_prob(self, outputs: Tensor, latent: Tensor, actions: Tensor) -> tuple[Tensor, Backward]:
        logs = self.logits(outputs).log_softmax(1)
        chosen = actions.long()[:, None]

        def backward(at_log_prob: Tensor, at_entropy: Tensor) -> Tensor:
            probs = logs.exp()
            surprise = (probs * logs).sum(1, keepdim=True) - logs
            gradient = surprise.mul_(at_entropy).sub_(at_log_prob).mul_(probs)
            return gradient.scatter_add_(1, chosen, at_log_prob.expand_as(chosen)).view_as(outputs)

        return logs.gather(1, chosen).sum((0, 1)), backward


class Gaussian(Distribution):
    """Independent normal actions, each with a learned width that is the same in every state."""

    def __init__(self, size: int, log_std: float, width: int = 1) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.full((size, width), log_std))

    def variance(self, latent: Tensor) -> tuple[Tensor, Callable[[Tensor], object]]:
        """The variance, and a function that carries a gradient at its log back to `log_std`."""

        def backward(at_log_variance: Tensor) -> Tensor:
            return torch.mul(at_log_variance.sum(1, keepdim=True), 2, out=self.log_std.grad)

        return (2 * self.log_std).exp(), backward

    def noise(self, steps: int, envs: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        return iter(torch.randn(steps, self.size, envs, generator=generator) * self.log_std.exp())

    def sample(self, outputs: Tensor, latent: Tensor, noise: Tensor) -> Tensor:
        return outputs + noise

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
