"""A batch of envs as a policy meets it: flat observations, checked, and episodes tallied."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.normalizing import tap_of
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.spaces import ActionCodec, ObservationCodec, describe
from rllib_ugtc.envs.state import members_of, put_state, state_of
from rllib_ugtc.errors import EnvError

_LARGEST = 3e38  # that float32 holds


class Step(NamedTuple):
    reached: np.ndarray  # [N, features]: where the action led, before any reset
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # never together with `terminated`
    ended: np.ndarray | None  # either of the two; None if no episode ended


@dataclass
class Episodes:
    """Finished episodes, in order of their ending."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    envs: list[int] = field(default_factory=list)


def close_batch(envs: VectorEnv) -> None:
    try:
        with Isolation(0):
            envs.close()
    finally:
        envs.closed = True  # or its finaliser would close them again


class Stepper:
    observations: np.ndarray  # [N, features]: what the next actions answer
    cut: np.ndarray  # [N]: whose episode the last step's `limit` ended

    def __init__(self, source: EnvSource, count: int, envs: VectorEnv | None = None) -> None:
        """`envs` takes the place of the source's own batch."""
        self.name, self.count = source.name, count
        wrapped = source.wrappers or getattr(source.maker, "additional_wrappers", ())
        self.known_code = source.known_independent and not wrapped  # a wrapper may hold a function
        self.envs = envs or source.batch(count)
        try:
            self.observation_codec = ObservationCodec(describe(self.envs.single_observation_space))
            self.action_codec = ActionCodec(describe(self.envs.single_action_space))
        except BaseException:
            self.close()
            raise
        self.taps = [tap for env in members_of(self.envs) if (tap := tap_of(env))]
        self.returns, self.lengths = np.zeros(count), np.zeros(count, np.int64)
        self.finished = Episodes()
        self.clock = 0
        self.chatty = source.uses_pybullet  # it prints as it connects, in the first reset

    def reset(self, seeds: list[int]) -> None:
        self.returns[:], self.lengths[:], self.finished = 0, 0, Episodes()
        with quiet() if self.chatty else nullcontext():
            self.observations = self._observed(self.envs.reset(seed=seeds)[0])

    def step(self, actions: np.ndarray, limit: int | None = None) -> Step:
        """Take the policy's actions, and reset each env whose episode ends or reaches `limit`."""
        raw, rewards, terminated, truncated, _ = self.envs.step(self.action_codec.decode(actions))
        self.clock += 1
        self.observations = reached = self._observed(raw)
        self.check("reward", rewards)
        self.returns += [tap.take() for tap in self.taps] if self.taps else rewards
        self.lengths += 1
        ended = np.logical_or(terminated, truncated)
        if limit is not None:
            self.cut = (self.lengths >= limit) & ~ended
            ended |= self.cut
        if not ended.any():
            return Step(reached, rewards, terminated, truncated, None)
        self.finished.returns += self.returns[ended].tolist()
        self.finished.lengths += self.lengths[ended].tolist()
        self.finished.envs += np.flatnonzero(ended).tolist()
        self.returns[ended], self.lengths[ended] = 0, 0
        # Copies, as a batch may clear its own arrays and the mask when it resets.
        terminated = np.array(terminated, bool)
        step = Step(reached, np.array(rewards), terminated, ended & ~terminated, ended.copy())
        self.observations = self._observed(self.envs.reset(options={"reset_mask": ended})[0])
        return step

    def take_finished(self) -> Episodes:
        finished, self.finished = self.finished, Episodes()
        return finished

    def get_state(self) -> Any:
        return state_of(self.envs), self.observations, self.returns, self.lengths, self.clock

    def set_state(self, state: Any) -> None:
        """After a reset, go to where `get_state` was called."""
        put_state(self.envs, state[0])
        _, observations, self.returns, self.lengths, self.clock = state
        self.observations = observations.astype(self.observation_codec.dtype)

    def close(self) -> None:
        """An env that fails to close must not cost a result."""
        try:
            close_batch(self.envs)
        except Exception as error:
            logging.getLogger(__name__).warning("closing %s raised %r", self.name, error)

    def _observed(self, raw: object) -> np.ndarray:
        observations = self.observation_codec.encode(raw)
        self.check("observation", observations)
        return observations

    def check(self, what: str, values: np.ndarray) -> None:
        flat = values.ravel()
        if flat.dot(flat) < _LARGEST:  # the cheapest call that reads every number
            return
        if what == "observation" and np.abs(flat).max() < _LARGEST:  # only rewards get squared
            return
        worst = np.unravel_index(np.argmax(np.abs(np.nan_to_num(flat, nan=np.inf))), values.shape)
        index = f"[{worst[1]}]" if values.ndim > 1 else ""
        raise EnvError(
            f"{self.name}: {what}{index} of env {worst[0]} is {values[worst]} at its step "
            f"{self.clock}; nothing was learned from it"
        )
