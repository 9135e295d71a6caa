"""Envs that normalise by running statistics, which each copy gathers anew and no policy holds."""

import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rllib_ugtc.envs.state import layers_of
from rllib_ugtc.errors import InputError

_STATISTIC = re.compile(
    r"mean|var|std|rms|sigma|stat(s|istics)|scale|norm|filter|moments"
    r"|(^|_)(mu|m2|avg|average|sum|min|max|low?|hi(gh)?|peak)s?(_|$)"
)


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


def _text(value: Any, depth: int = 3) -> str:
    if depth and hasattr(value, "__dict__"):
        return repr({name: _text(part, depth - 1) for name, part in vars(value).items()})
    return repr(value)


def statistics_of(env: gym.Env) -> dict[tuple[int, str], str]:
    """Users' attributes that are named like running statistics, by layer, as text to compare."""
    return {
        (id(layer), name): _text(value)
        for layer in layers_of(env)
        if not type(layer).__module__.startswith("gymnasium.")
        for name, value in vars(layer).items()
        if _STATISTIC.search(name)
    }


class _Recorder(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.log: list[str] = []

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.log.append(repr(result[:2]))
        return result


def drifting_statistic(
    env: gym.Env, play: Callable[[], np.ndarray]
) -> tuple[np.ndarray, str | None]:
    """Call `play`, which gives rows of observations, a reward and two flags, on a spare `env`.

    Also names a statistic, if there is one, that makes the same episode look different next time.
    """
    before, layers = statistics_of(env), layers_of(env)
    holders = {layer for layer, _ in before}
    beneath = {id(w): _Recorder(w.env) for w in layers[:-1] if id(w) in holders}
    for layer in layers[:-1]:
        layer.env = beneath.get(id(layer), layer.env)
    first = play()
    moved = [key for key, text in statistics_of(env).items() if text != before.get(key)]
    if not moved:
        return first, None
    again = play()
    if again.shape != first.shape:
        return first, None
    drifts = (again != first).any(0)
    seen, paid = drifts[:-3].any(), drifts[-3] and not tap_of(env)
    for layer, name in moved:
        if layer in beneath:  # a wrapper is the cause if what reached it was the same both times
            log = beneath[layer].log
            guilty = (seen or paid) and log[: len(log) // 2] == log[len(log) // 2 :]
        else:  # other rewards would mean another task, as in an env that works through a data set
            guilty = seen and not drifts[-3:].any()
        if guilty:
            return first, name
    return first, None


def refusal(name: str, holder: str) -> InputError:
    return InputError(
        f"{name} normalises by running statistics ({holder}), which evaluation and a loaded policy "
        "would lack; remove that, as normalize_observations and normalize_returns do the same "
        "inside the policy"
    )
