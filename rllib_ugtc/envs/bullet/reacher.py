"""Batched Reacher: a two-joint arm that is paid for bringing its tip nearer to a target."""

from math import cos, hypot, sin

import numpy as np
from pybullet import getJointStates, getLinkState

from rllib_ugtc.envs.bullet.batch import BulletBatch, Motors

_MAX_TORQUE = 0.05
_MAX_START_ANGLE = 3.14
_PAY_PER_METRE = 100.0
_WORK_COST = 0.1
_EFFORT_COST = 0.01
_JAMMED_ELBOW_COST = 0.1


class ReacherBatch(BulletBatch):
    """Observes the target's x and y, the tip's offset from it, and the shoulder and the elbow.

    Nothing touches the target, so it is only a pair of numbers here.
    """

    def __init__(self, env_id: str, num_envs: int) -> None:
        super().__init__(env_id, num_envs)
        robot = self._references[0].robot
        self._motors = Motors([robot.central_joint, robot.elbow_joint], [_MAX_TORQUE] * 2)
        self._tip = robot.fingertip.bodyPartIndex
        self._max_target = robot.TARG_LIMIT
        self._targets = [[0.0, 0.0]] * num_envs
        self._distances = [0.0] * num_envs

    def _restart(self, indices: list[int]) -> np.ndarray:
        for index in indices:
            draw = self._generators[index].uniform
            self._targets[index] = draw(-self._max_target, self._max_target, 2).tolist()
            self._motors.pose(self._clients[index], draw(-_MAX_START_ANGLE, _MAX_START_ANGLE, 2))
        return np.array([self._observe(index) for index in indices], np.float32)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # With so few numbers an env, plain floats are quicker than arrays.
        observations: list[float] = []
        rewards = []
        drive, distances = self._motors.drive, self._distances
        efforts = np.abs(actions).tolist()
        for index, torques in enumerate(self._motors.torques(actions)):
            drive(self._clients[index], torques)
            before = distances[index]
            observation = self._observe(index)
            observations += observation
            shoulder_speed, elbow, elbow_speed = observation[-3:]
            shoulder_effort, elbow_effort = efforts[index]
            rewards.append(
                _PAY_PER_METRE * (before - distances[index])
                - shoulder_effort * (_WORK_COST * abs(shoulder_speed) + _EFFORT_COST)
                - elbow_effort * (_WORK_COST * abs(elbow_speed) + _EFFORT_COST)
                - _JAMMED_ELBOW_COST * (abs(abs(elbow) - 1) < 0.01)
            )
        return (
            np.array(observations, np.float32).reshape(self.num_envs, -1),
            np.array(rewards),
            np.zeros(self.num_envs, bool),
        )

    def _observe(self, index: int) -> tuple[float, ...]:
        """One env's observation; also notes how far its tip is from the target."""
        client, motors = self._clients[index], self._motors
        shoulder, elbow = getJointStates(motors.body, motors.joints, client)
        tip_x, tip_y, _ = getLinkState(motors.body, self._tip, 0, 0, client)[0]
        x, y = self._targets[index]
        self._distances[index] = hypot(tip_x - x, tip_y - y)
        scale, offset = motors.scale, motors.offset
        # The shoulder has no limits, which PyBullet reports as 1 and 0, and is scaled even so.
        angle = shoulder[0] * scale[0] + offset[0]
        return (
            x,
            y,
            tip_x - x,
            tip_y - y,
            cos(angle),
            sin(angle),
            shoulder[1] * scale[1],
            elbow[0] * scale[2] + offset[2],
            elbow[1] * scale[3],
        )
