"""Batches of ordinary Gymnasium envs."""

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from rllib_ugtc.envs.state import put_state, state_of
from rllib_ugtc.errors import InputError


def step_each(
    envs: Sequence[gym.Env], actions: np.ndarray
) -> tuple[list[Any], np.ndarray, np.ndarray, np.ndarray, Sequence[dict]]:
    """Step the envs in turn, and give their results by column."""
    each = actions.tolist() if actions.ndim == 1 else actions
    results = [env.step(action) for env, action in zip(envs, each, strict=True)]
    if len(results[0]) != 5:
        raise InputError(
            "an env's step must return (observation, reward, terminated, truncated, info), "
            "as in Gymnasium"
        )
    observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    return (
        list(observations),
        np.array(rewards, np.float64).reshape(len(envs)),
        np.array(terminated, bool).reshape(len(envs)),
        np.array(truncated, bool).reshape(len(envs)),
        infos,
    )


class EnvList(VectorEnv):
    """Any envs, stepped in turn. Observations come as a list, and infos are dropped.

    `SyncVectorEnv` would merge infos and copy observations twice, which costs more than a step
    of a classic-control task.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self.num_envs = list(envs), len(envs)
        parameters = inspect.signature(envs[0].unwrapped.reset).parameters.values()
        if not any(p.name == "seed" or p.kind == p.VAR_KEYWORD for p in parameters):
            raise InputError(
                "an env's reset must take (*, seed=None, options=None), as in Gymnasium"
            )
        self.single_observation_space = envs[0].observation_space
        self.single_action_space = envs[0].action_space
        self.observations: list[Any] = [None] * len(envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        chosen = np.flatnonzero(options["reset_mask"]) if options else range(self.num_envs)
        for index in chosen:
            result = self.envs[index].reset(seed=seed and seed[index])
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError("an env's reset must return (observation, info), as in Gymnasium")
            self.observations[index] = result[0]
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
        for env in self.envs:
            env.close()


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
