"""UGTC for a training loop of your own."""

import math
from typing import Any, get_args

import torch
from torch import Tensor, nn

from rllib_ugtc.core.advantages.critics import GatedCritics
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate, Transitions
from rllib_ugtc.core.specs import Activation, GateSpec


class UGTCModule(nn.Module):
    """The fast critic, the slow ensemble and the gate, as a drop-in for GAE.

    Call `compute_advantages` once per rollout, then train the critics on that rollout: by
    `update()`, or by adding `critic_loss()` to a loss of your own.

    `settings` are `lambda_fast`, `lambda_slow`, `ensemble_size`, `gate_sharpness`,
    `gate_momentum`, `gate`, `gate_constant` and `ugtc_hiddens`. Initial weights and minibatches
    follow torch's global seed. Observations and rewards are used as given.
    """

    def __init__(
        self, obs_dim: int, *, activation: Activation = "tanh", lr: float = 1e-3, **settings: Any
    ) -> None:
        super().__init__()
        if activation not in get_args(Activation):
            raise ValueError(f"activation={activation!r} must be one of {get_args(Activation)}")
        self.obs_dim, self.lr = obs_dim, lr
        self.critics = GatedCritics(obs_dim, activation, GateSpec(**settings), None)
        self.estimate: AdvantageEstimate | None = None  # of the last rollout: values, targets, gate
        self._observations = torch.empty(0)
        self._optimizer: torch.optim.Optimizer | None = None

    def forward(self, obs: Any) -> Tensor:
        """Values [critics, ...] of observations [..., obs_dim]; the fast critic comes first."""
        obs = self._tensor(obs)
        values = self.critics(obs.reshape(-1, self.obs_dim).T)
        return values.view(len(values), *obs.shape[:-1])

    @torch.inference_mode(False)  # what it keeps must be fit for a later backward pass
    @torch.no_grad()
    def compute_advantages(
        self,
        obs: Any,
        next_obs: Any,
        rewards: Any,
        dones: Any,
        gamma: float = 0.99,
        truncated: Any = None,
    ) -> Tensor:
        """Unnormalised advantages, shaped like `rewards`: [T] or [T, N]. Arrays are fine too.

        `dones` marks the last step of an episode. Where `truncated` is set, the episode was cut by
        a time limit, and `next_obs` there, which must be its final observation, keeps its value.
        In training mode, each call moves the gate's running average of disagreement.
        """
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma={gamma} must lie from 0 to 1")
        obs, next_obs, rewards, dones = map(self._tensor, (obs, next_obs, rewards, dones))
        cut = torch.zeros_like(dones) if truncated is None else self._tensor(truncated)
        if rewards.ndim not in (1, 2) or not rewards.numel():
            raise ValueError(f"rewards has shape {list(rewards.shape)}; give [T] or [T, N]")
        shape, wide = list(rewards.shape), [*rewards.shape, self.obs_dim]
        given = {"obs": obs, "next_obs": next_obs, "rewards": rewards, "dones": dones}
        for name, column in (given | {"truncated": cut}).items():
            wanted = wide if name.endswith("obs") else shape
            if list(column.shape) != wanted:
                raise ValueError(f"{name} has shape {list(column.shape)}, but must be {wanted}")
            if not math.isfinite(column.sum()):
                raise ValueError(f"{name} holds NaN or infinity")

        grid = (len(rewards), -1)
        obs, next_obs = obs.reshape(*grid, self.obs_dim), next_obs.reshape(*grid, self.obs_dim)
        limited = cut.reshape(grid) != 0
        steps = Transitions(rewards.reshape(grid), (dones.reshape(grid) != 0) & ~limited, limited)
        values = self(obs)
        # Nearly every next observation is the following row of `obs`, whose values are known.
        next_values = values.roll(-1, 1)
        unknown = ~steps.terminated
        unknown[:-1] &= (next_obs[:-1] - obs[1:]).abs_().sum(-1) > 0
        times, envs = unknown.nonzero().T
        next_values[:, times, envs] = self(next_obs[times, envs])
        self.estimate = self.critics.estimate(steps, values, next_values, gamma)
        self._observations = obs.flatten(0, 1).clone()  # the caller may refill its buffer
        if self.training:
            self.critics.track(self.estimate)
        return self.estimate.advantages.reshape(shape)

    def critic_loss(self, indices: Any = None) -> Tensor:
        """The critics' summed mean squared errors on the last rollout.

        `indices` picks a minibatch from the rollout flattened as `rewards.reshape(-1)`.
        """
        if self.estimate is None:
            raise RuntimeError("there is no rollout to learn from; call compute_advantages first")
        rows = slice(None) if indices is None else indices
        errors = self(self._observations[rows]) - self.estimate.targets.flatten(1)[:, rows]
        return errors.square().mean(1).sum()

    @torch.enable_grad()
    def update(self, epochs: int = 4, minibatch_size: int = 256) -> float:
        """Train the critics on the last rollout with Adam. Returns the last minibatch's loss."""
        self._optimizer = self._optimizer or torch.optim.Adam(self.parameters(), self.lr)
        for _ in range(epochs):
            for indices in torch.randperm(len(self._observations)).split(minibatch_size):
                loss = self.critic_loss(indices)
                self._optimizer.zero_grad()
                loss.backward()
                self._optimizer.step()
        return loss.item()

    def _tensor(self, data: Any) -> Tensor:
        like = self.critics.typical_disagreement
        return torch.as_tensor(data, dtype=like.dtype, device=like.device)
