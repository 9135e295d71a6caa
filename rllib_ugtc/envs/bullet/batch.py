"""What the batched PyBullet tasks share: physics clients, seeding, motors and the time limit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import pybullet
import pybullet_envs_gymnasium  # noqa: F401  (registers the ids)
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pybullet import TORQUE_CONTROL, setJointMotorControlArray, stepSimulation
from pybullet_utils.bullet_client import BulletClient


class BulletBatch(VectorEnv, ABC):
    """Copies of one task, each in a physics client of its own.

    The reference env loads each world and is not called again. Calls into PyBullet are positional
    where they can be, since parsing keywords costs as much as some of the calls.
    """

    def __init__(self, env_id: str, num_envs: int) -> None:
        self.spec = spec = gymnasium.spec(env_id)
        assert isinstance(spec.entry_point, str) and spec.max_episode_steps is not None
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.num_envs = num_envs
        self._references = [_load(spec.entry_point) for _ in range(num_envs)]
        self._clients: list[int] = [env.physicsClientId for env in self._references]
        self.single_observation_space = self._references[0].observation_space
        self.single_action_space = self._references[0].action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

        self._generators = [np.random.default_rng() for _ in range(num_envs)]
        self._action_shape = self.action_space.shape
        self._observations = np.zeros((num_envs, *self.single_observation_space.shape), np.float32)
        self._time_limit = spec.max_episode_steps
        self._clock = 0
        self._deadlines = np.zeros(num_envs, np.int64)
        self._started = False

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Restart the envs in `options["reset_mask"]`, or all, and observe every env.

        `seed` has one entry for each env, masked or not; an integer s stands for s, s + 1, ...
        """
        indices = self._selected(options)
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
            if len(seeds) != self.num_envs:
                raise ValueError(
                    f"got {len(seeds)} seeds; give one for each of {self.num_envs} envs"
                )
            for index in indices:
                if seeds[index] is not None:
                    self._generators[index] = np.random.default_rng(seeds[index])
                    self._forget(index)
        if indices:
            self._observations[indices] = self._restart(indices)
            self._deadlines[indices] = self._clock + self._time_limit
        self._started = True
        return self._observations.copy(), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step every env. Motors saturate at ±1, but the reward charges for the action as given."""
        if not self._started:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if actions.shape != self._action_shape:
            raise ValueError(f"actions have shape {actions.shape}; give {self._action_shape}")
        if not np.isfinite(actions).all():
            raise ValueError("actions contain NaN or infinity; has the policy diverged?")
        self._observations, rewards, terminated = self._advance(actions)
        self._clock += 1
        return self._observations.copy(), rewards, terminated, self._deadlines <= self._clock, {}

    def close_extras(self, **kwargs: Any) -> None:
        for env in self._references:
            env.close()
        # PyBullet hands the ids to the next clients, which a stray step must not drive.
        self._clients = [-1] * self.num_envs

    def _selected(self, options: dict[str, Any] | None) -> list[int]:
        if not options or "reset_mask" not in options:
            return list(range(self.num_envs))
        mask = np.asarray(options["reset_mask"])
        if mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask has shape {mask.shape}; give ({self.num_envs},)")
        if not self._started and not mask.all():
            raise gymnasium.error.ResetNeeded("the first reset() must cover every env")
        return mask.nonzero()[0].tolist()

    def _forget(self, index: int) -> None:
        """Drop whatever of env `index`'s past would outlive a restart."""

    @abstractmethod
    def _restart(self, indices: list[int]) -> np.ndarray:
        """Start new episodes in these envs and return their observations, [len(indices), D]."""

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Step the physics; return new arrays of observations, rewards and terminations."""


class Motors:
    """The driven joints of a robot, which have the same numbers in every client."""

    def __init__(self, joints: Sequence[Any], max_torques: Sequence[float]) -> None:
        self.body: int = joints[0].bodies[joints[0].bodyIndex]
        self.joints: tuple[int, ...] = tuple(joint.jointIndex for joint in joints)
        self._max_torques = np.array(max_torques)
        # Observed (angle, speed) pairs are raw * scale + offset, with an angle's limits at ±1.
        self.scale: list[float] = []
        self.offset: list[float] = []
        for joint in joints:
            slope = 2 / (joint.upperLimit - joint.lowerLimit)
            self.scale += [slope, 0.1]
            self.offset += [-1 - slope * joint.lowerLimit, 0.0]

    def torques(self, actions: np.ndarray) -> list[list[float]]:
        return (clip(actions, 1.0) * self._max_torques).tolist()

    def drive(self, client: int, torques: list[float]) -> None:
        """Advance one world by a step under these torques."""
        setJointMotorControlArray(
            self.body, self.joints, TORQUE_CONTROL, forces=torques, physicsClientId=client
        )
        stepSimulation(client)

    def pose(self, client: int, angles: np.ndarray, root: Sequence[float] = ()) -> None:
        """Put the robot at rest: the motors at `angles`, and its first joints at `root`."""
        joints = (*range(len(root)), *self.joints)
        positions = [(position,) for position in (*root, *angles.tolist())]
        pybullet.resetJointStatesMultiDof(self.body, joints, positions, physicsClientId=client)


def clip(values: np.ndarray, bound: float) -> np.ndarray:
    """`values` held within ±`bound`, in less time than `np.clip` takes to check its arguments."""
    return np.minimum(np.maximum(values, -bound), bound)


def _load(entry_point: str) -> Any:
    """A reference env with its world loaded."""
    env: Any = load_env_creator(entry_point)()
    # Left to connect by itself, it would join any shared-memory physics server on the machine.
    env._p = client = BulletClient(pybullet.DIRECT)
    env.physicsClientId, env.ownsPhysicsClient = client._client, True
    # Nothing is drawn, and the renderer's buffers take 4 MiB a client.
    client.unloadPlugin(client.loadPlugin("tinyRendererPlugin"))
    client.resetSimulation()
    client.setPhysicsEngineParameter(deterministicOverlappingPairs=1)
    env.reset(seed=0)
    for body in env.robot.objects:
        _unpair_empty_links(client, body)
    # With no more filters to set, this only adds a look-up to every candidate pair.
    client.unloadPlugin(client.loadPlugin("collisionFilterPlugin"))
    return env


def _unpair_empty_links(client: BulletClient, body: int) -> None:
    """Keep links with no geometry out of collision pairs: the same motion in a sixth less time.

    The MJCF loader makes such a link for every movable joint, and one for the base they hang from.
    """
    links = range(client.getNumJoints(body))
    empty = [link for link in links if client.getJointInfo(body, link)[2] != pybullet.JOINT_FIXED]
    for link in [-1, *empty] if empty else []:
        client.setCollisionFilterGroupMask(body, link, 0, 0)
