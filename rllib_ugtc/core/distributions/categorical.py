"""Discrete actions."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from rllib_ugtc.core.distributions.base import Backward, Distribution
from rllib_ugtc.core.specs import ModelSpec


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

    @classmethod
    def suiting(cls, spec: ModelSpec) -> Self | None:
        return cls(spec.action_choices) if spec.action_choices else None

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
