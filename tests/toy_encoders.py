"""Networks as their users would write them."""

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Extractor(BaseFeaturesExtractor):
    """Written for Stable-Baselines3."""

    def __init__(self, observation_space, features_dim=8, batch_norm=False):
        super().__init__(observation_space, features_dim)
        norm = nn.BatchNorm1d if batch_norm else nn.LayerNorm
        self.net = nn.Sequential(
            nn.Linear(observation_space.shape[0], 12, bias=not batch_norm),
            norm(12),
            nn.Tanh(),
            nn.Linear(12, features_dim),
        )

    def forward(self, observations):
        return self.net(observations)


class Everything(nn.Module):
    """Lazy layers, attention, dropout, BatchNorm, a frozen layer and an unused one."""

    def __init__(self, observation_space, width=8):
        super().__init__()
        self.tokens = nn.LazyLinear(2 * width)
        self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)
        self.norm, self.dropout = nn.LazyBatchNorm1d(), nn.Dropout(0.2)
        self.frozen, self.unused = nn.Linear(width, width).requires_grad_(False), nn.Linear(2, 2)

    def forward(self, observations):
        tokens = self.tokens(observations.flatten(1)).unflatten(1, (2, -1))
        mixed = self.attention(tokens, tokens, tokens)[0].mean(1)
        return self.dropout(self.norm(self.frozen(mixed)))


class PlainPython(nn.Module):
    """All that a replay of its kernels would get wrong."""

    def __init__(self, observation_space):
        super().__init__()
        self.linear, self.modes = nn.Linear(observation_space.shape[0], 6), []

    def forward(self, observations):
        self.modes.append((self.training, torch.is_grad_enabled()))
        sign = 1 if observations[0].tolist()[0] > -100 else -1
        observations.mul_(sign)
        extra = torch.from_numpy(abs(observations.numpy()[:, :1]))
        return torch.cat([self.linear(observations).tanh(), extra], 1)


class Witness(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.space = observation_space

    def forward(self, observations):
        self.seen = observations
        parts = observations.values() if isinstance(observations, dict) else [observations]
        return torch.cat([part.flatten(1) for part in parts], 1)


class Idioms(nn.Module):
    """A given backbone, a max-norm, a lambda, a layer used twice, and its own `train`."""

    def __init__(self, observation_space, backbone):
        super().__init__()
        twice = nn.Linear(8, 8)
        self.backbone, self.rest = (
            backbone,
            nn.Sequential(twice, nn.Tanh(), twice, nn.BatchNorm1d(8)),
        )
        self.whole = lambda x: self.rest(self.backbone(x))

    def train(self, mode=True):
        super().train(mode)

    def forward(self, observations):
        self.backbone.weight.data = torch.renorm(self.backbone.weight.data, 2, 0, 10.0)
        return self.whole(observations)


CACHED = nn.Linear(2, 2)


class Wrong(nn.Module):
    def __init__(self, observation_space, fault):
        super().__init__()
        self.fault = fault
        if fault == "constructor":
            self.size = observation_space.n
        self.weight = nn.Parameter(
            torch.ones(1, dtype=torch.float64 if fault == "double" else None)
        )
        self.part = {"cached": CACHED, "embeds": nn.Embedding(10, 2)}.get(fault)

    def forward(self, x):
        return {
            "squeezed": lambda: x.sum(1),
            "pair": lambda: (x, x),
            "pooled": lambda: x.mean(0, keepdim=True),
            "raises": lambda: x @ torch.ones(99, 2),
            "len": lambda: x.view(len(x), -1),
            "branch": lambda: x if x.sum() > 0 else -x,
            "embeds": lambda: self.part(x.long()).flatten(1),
        }.get(self.fault, lambda: x)()
