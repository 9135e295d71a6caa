"""Envs that normalise by running statistics, which each copy gathers anew and no policy holds."""

import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rllib_ugtc.envs.state import layers_of
from rllib_ugtc.errors import InputError

_STATISTIC = re.compile(r"mean|var|std|rms|sigma|stat(s|istics)|scale|norm|(^|_)(mu|m2|avg|sum)\b")


class RewardTap(gym.Wrapper):
    """Lies beneath `NormalizeReward`, so that returns are reported in the task's own units."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += np.asarray(result[1], float).item()
        return result

    def take(self) -> float:
        total, self.total = self.total, 0.0
        return total


def admit(env: gym.Env, name: str) -> None:
    """Refuse Gymnasium's observation normaliser, and tap the rewards that its other one gets."""
    for layer in layers_of(env):
        if isinstance(layer, NormalizeObservation) and layer.update_running_mean:
            raise refusal(name, type(layer).__name__)
        if isinstance(layer, NormalizeReward) and not isinstance(layer.env, RewardTap):
            layer.env = RewardTap(layer.env)


def tap_of(env: gym.Env) -> RewardTap | None:
    return next((layer for layer in layers_of(env)[::-1] if isinstance(layer, RewardTap)), None)


def statistics_of(env: gym.Env) -> dict[str, str]:
    """The attributes that are named like running statistics, as text to compare."""
    return {
        f"{type(layer).__name__}.{name}": repr(getattr(value, "__dict__", value))
        for layer in layers_of(env)
        for name, value in vars(layer).items()
        if _STATISTIC.search(name) and not isinstance(layer, NormalizeReward)
    }


def refusal(name: str, holder: str) -> InputError:
    return InputError(
        f"{name} normalises its observations by running statistics ({holder}), which evaluation "
        "and a loaded policy would lack; remove that, as normalize_observations does the same "
        "inside the policy"
    )
