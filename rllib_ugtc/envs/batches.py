"""Batches of ordinary Gymnasium envs."""

import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from rllib_ugtc.envs.state import put_state, state_of
from rllib_ugtc.errors import InputError

_STEP = "an env's step must return (observation, reward, terminated, truncated, info)"
_RESET = "an env's reset must return (observation, info)"


def step_each(
    envs: Sequence[gym.Env], actions: np.ndarray
) -> tuple[list[Any], np.ndarray, np.ndarray, np.ndarray, Sequence[dict]]:
    """Step the envs in turn, and give their results by column."""
    each: Any = actions
    if actions.ndim == 1:  # Python's ints for Discrete, and arrays for a Box of shape ()
        each = map(np.asarray, actions) if actions.dtype.kind == "f" else actions.tolist()
    try:
        results = [env.step(action) for env, action in zip(envs, each, strict=True)]
    except (TypeError, ValueError) as error:
        _blame_unpacking(error, _STEP)
        raise
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    except TypeError, ValueError:
        raise InputError(f"{_STEP}, as in Gymnasium") from None
    return (
        list(observations),
        _column("reward", rewards, float),
        _column("terminated", terminated, bool),
        _column("truncated", truncated, bool),
        infos,
    )


def reset_one(env: gym.Env, seed: int | None) -> tuple[Any, dict]:
    try:
        result = env.reset(seed=seed)
    except (TypeError, ValueError) as error:
        _blame_unpacking(error, _RESET)
        raise
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"{_RESET}, as in Gymnasium")
    return result


def close_each(envs: Iterable[gym.Env]) -> None:
    """Close them all, and only then raise what any of them raised."""
    with ExitStack() as stack:
        for env in reversed(list(envs)):
            stack.callback(env.close)


def _blame_unpacking(error: Exception, rule: str) -> None:
    """Gymnasium's wrappers take a result apart before it can be checked here."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if "unpack" in str(error) and frame.f_globals["__name__"].startswith("gymnasium."):
        raise InputError(f"{rule}, as in Gymnasium") from None


def _column(name: str, values: Sequence[Any], kind: type) -> np.ndarray:
    """One number for each env, whether it came bare, in an array or in a tensor."""
    with suppress(TypeError, ValueError, RuntimeError):
        column = np.array(values)
        if column.dtype.kind in "biuf":
            return column.astype(kind, copy=False).reshape(len(values))
    return np.array([_number(name, value, kind) for value in values], kind)


def _number(name: str, value: Any, kind: type) -> Any:
    with suppress(TypeError, ValueError, RuntimeError):
        number = (value if hasattr(value, "item") else np.asarray(value)).item()
        if not isinstance(number, str | bytes | dict):
            return kind(number)
    raise InputError(f"an env's step gave {name}={value!r}; it must be a single {kind.__name__}")


class EnvList(VectorEnv):
    """Any envs, stepped in turn. Observations come as a list, and infos are dropped.

    `SyncVectorEnv` would merge infos and copy observations twice, which costs more than a step
    of a classic-control task.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self.num_envs = list(envs), len(envs)
        self.single_observation_space = envs[0].observation_space
        self.single_action_space = envs[0].action_space
        self.observations: list[Any] = [None] * len(envs)
        self.exits = ExitStack()  # what is to be closed after these

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        chosen = np.flatnonzero(options["reset_mask"]) if options else range(self.num_envs)
        for index in chosen:
            self.observations[index] = reset_one(self.envs[index], seed and seed[index])[0]
        return self.observations, {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        self.observations, rewards, terminated, truncated, _ = step_each(self.envs, actions)
        return self.observations, rewards, terminated, truncated, {}

    def get_env_state(self) -> Any:
        return [state_of(env) for env in self.envs]

    def set_env_state(self, state: Any) -> None:
        for env, own in zip(self.envs, state, strict=True):
            put_state(env, own)

    def close_extras(self, **kwargs: Any) -> None:
        with self.exits:
            close_each(self.envs)


class CartPoles(CartPoleVectorEnv):
    """Gymnasium's vectorised CartPole, with resets left to the caller."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    fewest = 4  # with fewer envs than this, stepping them in turn is as fast
    state: Any

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if not options:
            return super().reset(seed=seed and seed[0])
        ended = options["reset_mask"]
        self.state[:, ended] = self.np_random.uniform(self.low, self.high, (4, ended.sum()))
        self.steps[ended] = 0
        self.prev_done[ended] = False
        return self.state.T.astype(np.float32), {}

    def get_env_state(self) -> Any:
        return self.state, self.steps

    def set_env_state(self, state: Any) -> None:
        self.state, self.steps = state
