"""Batched Hopper, Walker2D and HalfCheetah: robots in the x-z plane, paid for running along x."""

from abc import abstractmethod
from math import atan2, cos, sin
from typing import Any

import numpy as np
import pybullet
from pybullet import getContactPoints, getEulerFromQuaternion, getJointStates, getLinkState

from rllib_ugtc.envs.bullet.batch import BulletBatch, Motors, clip

_MAX_START_ANGLE = 0.1
_MAX_OBSERVATION = 5.0
_JOINT_AT_LIMIT = np.float32(0.99)
_TORSO_SPEED_SCALE = 0.3
_MAX_PITCH = 1.0
_MIN_HEIGHT = 0.8
_ANY_LINK = -2

# Positions of the three undriven joints that carry the torso: x, z and pitch.
_START = (0.0, 0.0, 0.0)
_ALOFT = (0.0, 100.0, 0.0)

# A reading is one env's unscaled observation (torso, joints, feet) followed by three more numbers.
_TORSO_COLUMNS = 8
_TORSO_SPEED_COLUMNS = slice(3, 6)
_X, _TURN, _HEALTH = -3, -2, -1


class LocomotionBatch(BulletBatch):
    """Reward = ±1 for health + speed along x - costs of work, effort and joints at their limits.

    As in the reference, an observation shows the feet's contacts of the step before. The reference
    heads for a point 1 km along x; no episode gets there, so that is simply the direction of x.
    """

    def __init__(self, env_id: str, num_envs: int) -> None:
        super().__init__(env_id, num_envs)
        env = self._references[0]
        robot, joints = env.robot, env.robot.ordered_joints
        self._motors = motors = Motors(joints, [robot.power * joint.power_coef for joint in joints])
        self._torso = robot.robot_body.bodyPartIndex
        (self._floor,) = env.scene.ground_plane_mjcf
        self._feet = {foot.bodyPartIndex: place for place, foot in enumerate(robot.feet)}
        self._airborne = [0.0] * len(self._feet)
        self._contacts = [self._airborne] * num_envs

        self._scale = np.ones(self._observations.shape[1])
        self._offset = np.zeros_like(self._scale)
        self._joint_columns = slice(_TORSO_COLUMNS, _TORSO_COLUMNS + 2 * len(joints))
        self._scale[_TORSO_SPEED_COLUMNS] = _TORSO_SPEED_SCALE
        self._scale[self._joint_columns] = motors.scale
        self._offset[0] = -robot.initial_z
        self._offset[self._joint_columns] = motors.offset

        self._work_pay = np.full(len(joints), env.electricity_cost / len(joints))
        self._effort_pay = np.full(len(joints), env.stall_torque_cost / len(joints))
        self._limit_pay = np.full(len(joints), env.joints_at_limit_cost)
        self._potential = _Potential(env, motors, len(self._scale) + 3)
        self._potentials = np.zeros(num_envs)

    @abstractmethod
    def _healthy(self, height: float, pitch: float, contacts: list[float]) -> bool:
        """Whether this step earns +1 rather than -1."""

    @abstractmethod
    def _terminated(self, readings: np.ndarray) -> np.ndarray:
        """Which episodes end here, [N]."""

    def _forget(self, index: int) -> None:
        # Moving a robot keeps its cached contact points; finding it off the floor drops them.
        client = self._clients[index]
        self._motors.pose(client, np.zeros(len(self._motors.joints)), _ALOFT)
        pybullet.performCollisionDetection(client)

    def _restart(self, indices: list[int]) -> np.ndarray:
        values: list[float] = []
        count = len(self._motors.joints)
        for index in indices:
            client = self._clients[index]
            angles = self._generators[index].uniform(-_MAX_START_ANGLE, _MAX_START_ANGLE, count)
            self._motors.pose(client, angles, _START)
            self._contacts[index] = self._airborne
            self._read(client, self._airborne, values)
        readings = np.array(values).reshape(len(indices), -1)
        self._potentials[indices] = self._potential(readings)
        return clip(self._scaled(readings), _MAX_OBSERVATION)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values: list[float] = []
        drive, read, body = self._motors.drive, self._read, self._motors.body
        floor, feet, contacts = self._floor, self._feet, self._contacts
        for index, torques in enumerate(self._motors.torques(actions)):
            client = self._clients[index]
            drive(client, torques)
            read(client, contacts[index], values)
            contacts[index] = touching = self._airborne.copy()
            for point in getContactPoints(body, floor, _ANY_LINK, _ANY_LINK, client):
                if point[3] in feet:
                    touching[feet[point[3]]] = 1.0
        readings = np.array(values).reshape(self.num_envs, -1)

        scaled = self._scaled(readings)
        joints, efforts = np.abs(scaled[:, self._joint_columns]), np.abs(actions)
        before, self._potentials = self._potentials, self._potential(readings)
        rewards = self._potentials - before
        rewards += readings[:, _HEALTH]
        # Row by row: a matrix product would round an env's reward by its place in the batch.
        rewards += np.vecdot(efforts * joints[:, 1::2], self._work_pay)
        rewards += np.vecdot(efforts * efforts, self._effort_pay)
        rewards += np.vecdot(joints[:, ::2] > _JOINT_AT_LIMIT, self._limit_pay)
        return clip(scaled, _MAX_OBSERVATION), rewards, self._terminated(readings)

    def _read(self, client: int, contacts: list[float], values: list[float]) -> None:
        """Append one env's reading to `values`."""
        body = self._motors.body
        (x, _, z), turn, _, _, _, _, (vx, _, vz), _ = getLinkState(body, self._torso, 1, 0, client)
        # Past a quarter turn the Euler angles fold over, and the yaw becomes half a turn.
        roll, pitch, yaw = getEulerFromQuaternion(turn)
        along, across = cos(yaw), -sin(yaw)
        values += (z, across, along, along * vx, across * vx, vz, roll, pitch)
        for angle, speed, _, _ in getJointStates(body, self._motors.joints, client):
            values.append(angle)
            values.append(speed)
        values += contacts
        health = 1.0 if self._healthy(z, pitch, contacts) else -1.0
        values += (x, 2 * atan2(turn[1], turn[3]), health)

    def _scaled(self, readings: np.ndarray) -> np.ndarray:
        scaled = readings[:, :_X] * self._scale
        scaled += self._offset
        return scaled.astype(np.float32)


class WalkerBatch(LocomotionBatch):
    """Hopper and Walker2D, whose episodes end when the torso sinks or tips over."""

    def _healthy(self, height: float, pitch: float, contacts: list[float]) -> bool:
        return height > _MIN_HEIGHT and abs(pitch) < _MAX_PITCH

    def _terminated(self, readings: np.ndarray) -> np.ndarray:
        return readings[:, _HEALTH] < 0


class CheetahBatch(LocomotionBatch):
    """HalfCheetah, which is fined for tipping over or kneeling but carries on."""

    def _healthy(self, height: float, pitch: float, contacts: list[float]) -> bool:
        _, front_shin, front_thigh, _, back_shin, back_thigh = contacts
        kneeling = front_shin or front_thigh or back_shin or back_thigh
        return abs(pitch) < _MAX_PITCH and not kneeling

    def _terminated(self, readings: np.ndarray) -> np.ndarray:
        return np.isnan(readings[:, _X])


class _Potential:
    """The mean x of the robot's links and the floor over the step's duration, from readings.

    Working it out saves asking PyBullet for every link, the dearest of the queries. With points of
    the plane as z + ix, a turn by t about y is a product with exp(it), so each link lies at the
    torso plus a sum of fixed arms, each turned by the torso's and some joints' angles.
    """

    def __init__(self, env: Any, motors: Motors, reading_size: int) -> None:
        client, body, torso = env.physicsClientId, motors.body, env.robot.robot_body.bodyPartIndex
        links = pybullet.getNumJoints(body, client)
        # Segment 0 turns with the torso, and segment k + 1 with motor k.
        turns = np.zeros((len(motors.joints) + 1, reading_size))
        turns[0, _TURN] = 1
        segments = {-1: 0}
        arms = np.zeros((links + 1, len(turns)), complex)  # the last row is the base, link -1
        for link in range(links):
            *_, axis, pivot, _, parent = pybullet.getJointInfo(body, link, client)
            centre = pybullet.getDynamicsInfo(body, link, client)[3]
            segments[link] = segments[parent]
            if link in motors.joints:
                motor = motors.joints.index(link)
                segments[link] = motor + 1
                turns[motor + 1] = turns[segments[parent]]
                # PyBullet places links as they were before the last substep moved the joints.
                column = _TORSO_COLUMNS + 2 * motor
                turns[motor + 1, column : column + 2] = axis[1], -axis[1] * env.scene.timestep
            arms[link] = arms[parent]
            # The pivot of the first slider does not turn, but cancels against the torso's below.
            arms[link, segments[parent]] += complex(pivot[2], pivot[0])
            arms[link, segments[link]] += complex(centre[2], centre[0])
        self._weight = links / (links + 1) / env.scene.dt
        mean_arms = arms[:links].mean(axis=0) - arms[torso]
        self._turns = turns
        self._phases = np.angle(mean_arms)
        self._lengths = np.abs(mean_arms)

    def __call__(self, readings: np.ndarray) -> np.ndarray:
        angles = np.vecdot(readings[:, None], self._turns)
        angles += self._phases
        return self._weight * (readings[:, _X] + np.vecdot(np.sin(angles), self._lengths))
