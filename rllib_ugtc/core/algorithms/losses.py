"""The objectives, as pure functions. Each argument holds one number for each step of a batch."""

import torch
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import ensemble_disagreement


def clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """PPO's objective (Schulman et al., 2017), and its slope in the log-probability.

    min(ratio * A, clip(ratio, low, high) * A), where ratio = pi(a | s) / pi_old(a | s).
    """
    ratio = log_ratio.exp()
    gain = ratio * advantages
    clipped = ratio.clamp_(low, high).mul_(advantages)
    return torch.minimum(gain, clipped), gain.masked_fill(gain > clipped, 0)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """ratio - 1 - log(ratio), whose mean under pi_old is KL(pi_old || pi) (Schulman, 2020)."""
    return log_ratio.expm1() - log_ratio


def smoothed_actions(actions: Tensor, noise: Tensor, width: float, limit: float) -> Tensor:
    """TD3's target policy smoothing (Fujimoto et al., 2018), for standard normal `noise`."""
    return (noise * width).clamp_(-limit, limit).add_(actions).clamp_(-1, 1)


def backup_weights(values: Tensor, sharpness: float) -> Tensor:
    """SUNRISE (Lee et al., 2021): from 1 where the targets [networks, n] agree, down to a half."""
    return torch.sigmoid(-sharpness * ensemble_disagreement(values)) + 0.5
