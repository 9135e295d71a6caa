"""A bounded pool of critic samples from the recent part of a run."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.models.value_model import ValueModel
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.networks.protocol import chunks

WINDOW = 0.25  # the share of the run so far that counts as recent


def recent_places(iterations: Tensor) -> Tensor:
    """Which places were filled within the window, the oldest first. An empty one holds 0."""
    times, order = iterations.sort()
    return order[(times > 0) & (times > (1 - WINDOW) * times[-1] - 1.5)]


class Pool(nn.Module):
    """Samples are thinned more as the run grows. Each keeps the normalisers, and the state of
    any encoder, that it was drawn under."""

    drawn_at: Tensor  # [size]: the iteration, from 1; 0 while a place is empty
    input_shift: Tensor
    input_scale: Tensor
    return_shift: Tensor
    return_scale: Tensor
    width: Tensor  # of the middle 95% of the samples' values, in reward units
    effective_size: Tensor  # how many independent samples the pool is worth

    def __init__(self, model: ValueModel, size: int) -> None:
        super().__init__()
        like = model.value_networks()[0]
        vars(self)["model"] = model  # not a submodule: it is saved apart
        self.model: ValueModel
        self.networks = StackedMLP(size, like.sizes, like.activation).requires_grad_(False)
        self.encoders = nn.Module()
        for index, tensor in enumerate(_changing(model).values()):
            self.encoders.register_buffer(str(index), tensor.new_zeros(size, *tensor.shape))
        shape = size, model.point_size, 1
        self.register_buffer("drawn_at", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("input_shift", model.observations.shift.new_zeros(shape))
        self.register_buffer("input_scale", torch.ones(shape))
        self.register_buffer("return_shift", torch.zeros(size, 1))
        self.register_buffer("return_scale", torch.ones(size, 1))
        self.register_buffer("width", torch.zeros(()))
        self.register_buffer("effective_size", torch.zeros(()))

    def offer(self, model: ValueModel, points: Tensor, iteration: int) -> None:
        """Keep the current sample if it is time for one. An ensemble's chains take turns."""
        times = self.drawn_at.tolist()
        if iteration - max(times) < WINDOW * iteration / len(times):
            return
        place = times.index(min(times))
        network, chains = model.value_networks()
        for kept, live in zip(self.networks.parameters(), network.parameters(), strict=True):
            kept[place] = live[chains[place % len(chains)]]
        for rows, now in zip(self.encoders.buffers(), _changing(model).values(), strict=True):
            rows[place] = now.detach()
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
        recent, normalizer = recent_places(self.drawn_at), self.model.observations
        if encoder := self.model.value_encoder:
            rows = []
            for place in recent.tolist():
                kept = [tensors[place] for tensors in self.encoders.buffers()]
                state = dict(zip(encoder.changing(), kept, strict=True))
                statistics = self.input_shift[place], self.input_scale[place]
                pieces = (normalizer.forward(piece, statistics) for piece in chunks(points.T))
                features = torch.cat([encoder.predict_with(state, piece) for piece in pieces], 1)
                rows.append(self.networks.member(place).predict(features)[0, 0])
            outputs = torch.stack(rows)
        else:
            statistics = self.input_shift, self.input_scale
            pieces = (
                normalizer.forward(piece, statistics)
                for piece in chunks(points.T, shrink=len(self.drawn_at) // 8)
            )
            outputs = torch.cat([self.networks.forward(x).outputs[recent, 0] for x in pieces], 1)
        return torch.addcmul(self.return_shift[recent], outputs, self.return_scale[recent])


def _changing(model: ValueModel) -> dict[str, Tensor]:
    return model.value_encoder.changing() if model.value_encoder else {}
