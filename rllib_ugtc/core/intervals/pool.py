"""A bounded pool of critic samples from the recent part of a run."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.core.networks.mlp import StackedMLP, chunks
from rllib_ugtc.core.networks.normalizer import OBSERVATION_CLIP

WINDOW = 0.25  # the share of the run so far that counts as recent


def recent_places(iterations: Tensor) -> Tensor:
    """Which places were filled within the window, the oldest first. An empty one holds 0."""
    times, order = iterations.sort()
    return order[(times > 0) & (times > (1 - WINDOW) * times[-1] - 1.5)]


class Pool(nn.Module):
    """Samples are thinned more as the run grows. Each keeps the normalisers it was drawn under."""

    drawn_at: Tensor  # [size]: the iteration, from 1; 0 while a place is empty
    input_shift: Tensor
    input_scale: Tensor
    return_shift: Tensor
    return_scale: Tensor
    width: Tensor  # of the middle 95% of the samples' values, in reward units
    effective_size: Tensor  # how many independent samples the pool is worth

    def __init__(self, model: Policy, size: int) -> None:
        super().__init__()
        like = model.value_networks()[0]
        self.clip = OBSERVATION_CLIP if model.observations.enabled else torch.inf
        self.networks = StackedMLP(size, like.sizes, like.activation).requires_grad_(False)
        self.register_buffer("drawn_at", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("input_shift", torch.zeros(size, like.sizes[0], 1))
        self.register_buffer("input_scale", torch.ones(size, like.sizes[0], 1))
        self.register_buffer("return_shift", torch.zeros(size, 1))
        self.register_buffer("return_scale", torch.ones(size, 1))
        self.register_buffer("width", torch.zeros(()))
        self.register_buffer("effective_size", torch.zeros(()))

    def offer(self, model: Policy, points: Tensor, iteration: int) -> None:
        """Keep the current sample if it is time for one. An ensemble's chains take turns."""
        times = self.drawn_at.tolist()
        if iteration - max(times) < WINDOW * iteration / len(times):
            return
        place = times.index(min(times))
        network, chains = model.value_networks()
        for kept, live in zip(self.networks.parameters(), network.parameters(), strict=True):
            kept[place] = live[chains[place % len(chains)]]
        self.drawn_at[place] = iteration
        features = len(model.observations.shift)  # any actions follow, and need no scaling
        self.input_shift[place, :features, 0] = model.observations.shift
        self.input_scale[place, :features, 0] = model.observations.scale
        self.return_shift[place], self.return_scale[place] = (
            model.returns.shift,
            model.returns.scale,
        )
        if place % 4 == 3:
            self._diagnose(points[:: -(-len(points) // 16)])

    def _diagnose(self, points: Tensor) -> None:
        deviations = (values := self.values(points)) - values.mean(0)
        variance = deviations.square().mean(0)
        memory = (deviations[1:] * deviations[:-1]).sum() / (deviations.square().sum() + 1e-30)
        self.width.copy_(3.92 * variance.sqrt().mean())
        self.effective_size.copy_(
            len(values) * (1 - memory.clamp_min(0)) / (1 + memory.clamp_min(0))
        )

    def values(self, points: Tensor) -> Tensor:
        """Raw [batch, features] to reward units, [recent samples, batch], the oldest first."""
        recent, pieces = recent_places(self.drawn_at), []
        for piece in chunks(points.T, shrink=len(self.drawn_at) // 8):
            inputs = ((piece - self.input_shift) / self.input_scale).clamp_(-self.clip, self.clip)
            outputs = self.networks.trace(inputs)[-1][:, 0]
            pieces.append(torch.addcmul(self.return_shift, outputs, self.return_scale)[recent])
        return torch.cat(pieces, 1)
