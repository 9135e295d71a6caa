"""Gymnasium envs that play a finite MDP: a batch, and a single one that is a batch of one."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rllib_ugtc.envs.tabular.mdp import MDP, grid, random_mdp

_METADATA = {"render_modes": ["rgb_array", "ansi"], "render_fps": 8}
_CELL_PIXELS = 32


class TabularBatch(VectorEnv):
    def __init__(
        self,
        mdp: MDP,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        if autoreset_mode == AutoresetMode.SAME_STEP:
            raise ValueError("autoreset_mode must be NEXT_STEP or DISABLED")
        self.mdp, self.num_envs, self.render_mode = mdp, num_envs, render_mode
        self.limit = max_episode_steps or np.inf
        self.metadata = _METADATA | {"autoreset_mode": autoreset_mode}
        states, actions, _ = mdp.transitions.shape
        self.single_action_space = gym.spaces.Discrete(actions)
        self.single_observation_space = (
            gym.spaces.Discrete(states)
            if mdp.features is None
            else gym.spaces.Box(-1, 1, mdp.features.shape[1:])
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._cumulative, self._starts = mdp.transitions.cumsum(2), mdp.start.cumsum()
        self.state, self.steps = np.zeros((2, num_envs), np.int64)
        self.prev_done = np.zeros(num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self._restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.mdp.observe(self.state), {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        before = self.state
        self.state = self._draw(self._cumulative[before, actions], self.num_envs)
        means = self.mdp.rewards[before, actions, self.state]
        rewards = means + self.mdp.reward_std * self.np_random.standard_normal(self.num_envs)
        self.steps += 1
        terminated, truncated = self.mdp.terminal[self.state], self.steps >= self.limit
        if self.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP:
            stale = self.prev_done
            rewards[stale], terminated[stale], truncated[stale] = 0, False, False
            self._restart(stale)
            self.prev_done = terminated | truncated
        return self.mdp.observe(self.state), rewards, terminated, truncated, {}

    def render(self) -> Any:
        return (
            tuple(self._picture(int(state)) for state in self.state) if self.render_mode else None
        )

    def get_env_state(self) -> Any:
        return self.state, self.steps, self.prev_done

    def set_env_state(self, state: Any) -> None:
        self.state, self.steps, self.prev_done = state

    def _restart(self, chosen: np.ndarray) -> None:
        self.state[chosen] = self._draw(self._starts, int(np.count_nonzero(chosen)))
        self.steps[chosen], self.prev_done = 0, self.prev_done & ~chosen

    def _draw(self, cumulative: np.ndarray, count: int) -> np.ndarray:
        return (self.np_random.random((count, 1)) >= cumulative[..., :-1]).sum(1)

    def _picture(self, state: int) -> str | np.ndarray:
        kinds = self.mdp.terminal.astype(int)
        kinds[state] = 2
        rows = kinds.reshape(self.mdp.side or 1, -1)[::-1]
        if self.render_mode == "ansi":
            return "\n".join(" ".join(".GA"[kind] for kind in row) for row in rows)
        colours = np.array([(240, 240, 240), (60, 170, 90), (40, 90, 200)], np.uint8)
        image = colours[rows].repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
        image[::_CELL_PIXELS] = image[:, ::_CELL_PIXELS] = 160
        return image


class TabularEnv(gym.Env):
    metadata = _METADATA

    def __init__(self, mdp: MDP, render_mode: str | None = None) -> None:
        self.mdp, self.render_mode = mdp, render_mode
        self.batch = TabularBatch(mdp, 1, None, AutoresetMode.DISABLED, render_mode)
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.batch.np_random = self.np_random
        return self.batch.reset()[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.batch.np_random = self.np_random  # which the caller may have replaced
        observations, rewards, terminated, _, _ = self.batch.step(np.array([action]))
        return observations[0], float(rewards[0]), bool(terminated[0]), False, {}

    def render(self) -> Any:
        return self.batch.render()[0] if self.render_mode else None

    def get_env_state(self) -> Any:
        return self.batch.get_env_state()

    def set_env_state(self, state: Any) -> None:
        self.batch.set_env_state(state)


def _entry_point(player: type, build: Callable[..., MDP]) -> Callable[..., Any]:
    """Takes the arguments of both `build` and `player`, and says so in its signature."""
    own = signature(build).parameters

    def create(**arguments: Any) -> Any:
        mdp = build(**{name: arguments.pop(name) for name in own if name in arguments})
        return player(mdp, **arguments)

    both = [*own.values(), *list(signature(player).parameters.values())[1:]]
    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in both]
    vars(create).update(__signature__=signature(build).replace(parameters=parameters))
    vars(create).update(metadata=_METADATA)
    return create


grid_env, grid_batch = (_entry_point(player, grid) for player in (TabularEnv, TabularBatch))
random_env, random_batch = (
    _entry_point(player, random_mdp) for player in (TabularEnv, TabularBatch)
)
