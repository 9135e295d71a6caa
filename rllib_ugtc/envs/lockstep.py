"""Gymnasium tasks whose Python costs much beside their physics, stepped for all envs at once.

Gymnasium's own envs still start each episode, so a seed gives the same episodes as it does there.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ugtc.envs.batches import EnvList


class Lockstep(EnvList):
    fewest = 2  # with fewer envs than this, stepping them in turn is as fast

    def __init__(self, envs: Sequence[gym.Env], time_limit: int) -> None:
        super().__init__([env.unwrapped for env in envs])
        self.task: Any = self.envs[0]
        self.time_limit, self.steps = time_limit, np.zeros(len(envs), np.int64)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed, options=options)
        chosen = np.flatnonzero(options["reset_mask"]) if options else np.arange(self.num_envs)
        self.steps[chosen] = 0
        self._read_starts(chosen)
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards, terminated = self._advance(actions)
        self.steps += 1
        return self._observe(), rewards, terminated, self.steps >= self.time_limit, {}

    def _read_starts(self, indices: np.ndarray) -> None:
        raise NotImplementedError

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the rewards and the terminations."""
        raise NotImplementedError

    def _observe(self) -> np.ndarray:
        raise NotImplementedError


class Acrobots(Lockstep):
    """Gymnasium's equations of motion, which take arrays as they take numbers."""

    fewest = 6

    def __init__(self, envs: Sequence[gym.Env], time_limit: int) -> None:
        super().__init__(envs, time_limit)
        self.state = np.zeros((5, len(envs)))  # two angles, their speeds, and the torque
        self.top_speeds = np.array([[self.task.MAX_VEL_1], [self.task.MAX_VEL_2]])

    def _read_starts(self, indices: np.ndarray) -> None:
        for index in indices:
            self.state[:4, index] = self.envs[index].state

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state, dt = self.state, self.task.dt
        state[4] = np.take(self.task.AVAIL_TORQUE, actions)
        probe, total = state.copy(), np.zeros_like(state[:4])
        for weight, reach in ((1, dt / 2), (2, dt / 2), (2, dt), (1, 0)):  # Runge-Kutta
            slope = np.array(self.task._dsdt(probe)[:4])
            total, probe[:4] = total + weight * slope, state[:4] + reach * slope
        state[:4] += dt / 6 * total
        state[:2] -= 2 * np.pi * np.rint(state[:2] / (2 * np.pi))
        state[2:4] = np.minimum(np.maximum(state[2:4], -self.top_speeds), self.top_speeds)
        terminated = -np.cos(state[0]) - np.cos(state[0] + state[1]) > 1
        return terminated - 1.0, terminated

    def _observe(self) -> np.ndarray:
        observations = np.empty((6, self.num_envs), np.float32)
        angles, observations[4:] = self.state[:2], self.state[2:4]
        observations[0:4:2], observations[1:4:2] = np.cos(angles), np.sin(angles)
        return observations.T

    def get_env_state(self) -> Any:
        return super().get_env_state(), self.state, self.steps

    def set_env_state(self, state: Any) -> None:
        super().set_env_state(state[0])
        _, self.state, self.steps = state


class PlanarRunners(Lockstep):
    """MuJoCo's Hopper, Walker2d and HalfCheetah. A state is the positions, then the speeds."""

    def __init__(self, envs: Sequence[gym.Env], time_limit: int) -> None:
        from mujoco import mj_step

        super().__init__(envs, time_limit)
        task, self._mj_step = self.task, mj_step
        self.worlds = [env.data for env in self.envs]
        self._controls = [world.ctrl for world in self.worlds]
        self._parts = [part for world in self.worlds for part in (world.qpos, world.qvel)]
        # The cheetah cannot fall, and is the only one whose speeds are seen unclipped.
        self.falls, positions = hasattr(task, "is_healthy"), task.model.nq
        self.ceiling = np.full(positions + task.model.nv, np.inf)
        self.ceiling[positions:] = 10 if self.falls else np.inf
        self.healthy = np.tile([-np.inf, np.inf], (len(self.ceiling), 1))
        if self.falls:
            self.healthy[3:] = getattr(task, "_healthy_state_range", self.healthy[3:])
            self.healthy[1:3] = task._healthy_z_range, task._healthy_angle_range

    def _read_starts(self, indices: np.ndarray | None = None) -> None:
        self.state = np.concatenate(self._parts).reshape(self.num_envs, -1)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        task, before = self.task, self.state[:, 0]
        step, model, substeps = self._mj_step, task.model, task.frame_skip
        for world, control, action in zip(self.worlds, self._controls, actions, strict=True):
            control[:] = action
            step(model, world, substeps)
        self._read_starts()
        rewards = task._forward_reward_weight * ((self.state[:, 0] - before) / task.dt)
        healthy: Any = ((self.healthy[:, 0] < self.state) & (self.state < self.healthy[:, 1])).all(
            1
        )
        if self.falls:
            rewards += healthy * task._healthy_reward
        return rewards - task._ctrl_cost_weight * np.square(actions).sum(1), ~healthy

    def _observe(self) -> np.ndarray:
        return np.minimum(np.maximum(self.state, -self.ceiling), self.ceiling)[:, 1:]


# By entry point: an id may have been registered anew, for another env.
LOCKSTEP: dict[str, type[Lockstep]] = {
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": Acrobots,
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": PlanarRunners,
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": PlanarRunners,
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": PlanarRunners,
}
