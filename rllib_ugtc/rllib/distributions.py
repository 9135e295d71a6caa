"""A policy's actions as one of RLlib's distributions, for code that reads `action_dist_inputs`.

The inputs are laid out as RLlib's are: logits; or means, then log deviations, which are in the
env's units but for SAC's, which come before the tanh. Draws are the env's own actions.
"""

from typing import Any, Self

import numpy as np
import torch
from ray.rllib.core.distribution.distribution import Distribution
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDeterministic,
    TorchDiagGaussian,
    TorchMultiCategorical,
    TorchSquashedGaussian,
)
from torch import Tensor

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.core.distributions.categorical import Categorical
from rllib_ugtc.core.distributions.gaussian import Gaussian
from rllib_ugtc.core.distributions.squashed import LOG_STD_RANGE, Deterministic, SquashedGaussian
from rllib_ugtc.envs.spaces import ActionCodec

_LEAST_WIDTH = 1e-20  # torch's Normal refuses 0


def distribution_inputs(agent: Agent, observations: Any) -> Tensor:
    """[batch, inputs], from the env's raw observations."""
    model, codec = agent.model, agent.action_codec
    outputs, latent = model.policy(model.inputs(agent._encode(observations)[0]))
    own = model.distribution
    if isinstance(own, Categorical):
        rows = zip(own.logits(outputs), codec.choices, strict=True)
        return torch.cat([logits[:count] for logits, count in rows]).T
    if isinstance(own, SquashedGaussian):
        mean, log_std = outputs.chunk(2)
        return torch.cat([mean, log_std.clamp(*LOG_STD_RANGE)]).T
    mean = own.mode(outputs)
    assert isinstance(own, Gaussian | Deterministic)
    std = own.variance(latent)[0].sqrt() if isinstance(own, Gaussian) else own.exploration_noise
    radius, middle = (torch.tensor(x).float()[:, None] for x in (codec.radius, codec.middle))
    width = (std * radius).clamp_min(_LEAST_WIDTH).expand_as(mean)
    return torch.cat([mean * radius + middle, width.log()]).T


def distribution_class(agent: Agent) -> type[EnvActions]:
    squashed = isinstance(agent.model.distribution, SquashedGaussian)
    kind = _Choices if agent.action_codec.choices else _Squashed if squashed else _Clipped
    return type("EnvActions", (kind,), {"codec": agent.action_codec})


class EnvActions(Distribution):
    """One of RLlib's distributions, `inner`, whose draws are turned into the env's actions."""

    codec: ActionCodec

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def _to_env(self, draws: Tensor) -> Tensor:
        flat = draws.detach().reshape(-1, self.codec.size).numpy()
        actions = self.codec.decode(self._in_policy_units(flat))
        return torch.from_numpy(actions).reshape((*draws.shape[:-1], *self.codec.shape))

    def _in_policy_units(self, draws: np.ndarray) -> np.ndarray:
        return draws

    def _mode(self) -> Tensor:
        return self.inner.to_deterministic().sample()

    def to_deterministic(self) -> Distribution:
        return TorchDeterministic(self._to_env(self._mode()))

    def sample(self, **options: Any) -> Tensor:
        return self._to_env(self.inner.sample(**options))

    def rsample(self, **_: Any) -> Tensor:
        raise NotImplementedError("the trained module gives no gradients; use sample()")

    def kl(self, other: Self) -> Tensor:
        return self.inner.kl(other.inner)

    def entropy(self) -> Tensor:
        return self.inner.entropy()

    @classmethod
    def required_input_dim(cls, *_: Any, **__: Any) -> int:
        return sum(cls.codec.choices) or 2 * cls.codec.size


class _Choices(EnvActions):
    @classmethod
    def from_logits(cls, logits: Tensor, **_: Any) -> Self:
        return cls(TorchMultiCategorical.from_logits(logits, list(cls.codec.choices)))

    def _mode(self) -> Tensor:
        return torch.stack([part.logits.argmax(-1) for part in self.inner._cats], -1)

    def logp(self, value: Tensor, **_: Any) -> Tensor:
        return self.inner.logp(value.reshape(-1, self.codec.size) - torch.tensor(self.codec.start))


class _Clipped(EnvActions):
    """Draws are clipped to the bounds. Densities are those before clipping, as in training."""

    @classmethod
    def from_logits(cls, logits: Tensor, **_: Any) -> Self:
        return cls(TorchDiagGaussian.from_logits(logits))

    def _in_policy_units(self, draws: np.ndarray) -> np.ndarray:
        return self.codec.encode(draws)

    def logp(self, value: Tensor, **_: Any) -> Tensor:
        return self.inner.logp(value.reshape(-1, self.codec.size))


class _Squashed(EnvActions):
    @classmethod
    def from_logits(cls, logits: Tensor, **_: Any) -> Self:
        return cls(TorchSquashedGaussian.from_logits(logits))

    def _mode(self) -> Tensor:
        return self.inner.loc.tanh()  # RLlib's own leaves out the tanh

    def logp(self, value: Tensor, **_: Any) -> Tensor:
        radius = self.codec.radius
        stretch = float(np.log(radius[radius > 0]).sum())
        return self.inner.logp(torch.from_numpy(self.codec.encode(value.numpy()))) - stretch
