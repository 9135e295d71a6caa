"""What an algorithm may ask of a distribution on top of the actor.

Shapes: `outputs` [size, batch] and `latent` [width, batch] are the actor's last two layers;
`actions` is [dimensions, batch].
"""

from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor, nn

from rllib_ugtc.core.specs import ModelSpec

# Takes the loss's gradient at each log-probability [batch] and at each entropy (one number).
# Returns its gradient at `outputs`, and overwrites `.grad` of the distribution's own parameters.
Backward = Callable[[Tensor, Tensor], Tensor]


class Distribution(nn.Module):
    size: int

    @classmethod
    def suiting(cls, spec: ModelSpec) -> Self | None:
        """One for these actions and settings, or None if they are not this kind's."""
        raise NotImplementedError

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
